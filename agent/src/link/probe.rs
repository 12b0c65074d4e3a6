//! Before the first attempt: answering one peer at our advertised address, and dialing another at its.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use paceline_model::{Peer, Probed, text};
use paceline_support::listener;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

/// A service mesh accepts any connection, so only an answer shows that the peer was reached.
const GREETING: &[u8; 9] = b"paceline\n";
const TRY_WITHIN: Duration = Duration::from_secs(3);
const BETWEEN_TRIES: Duration = Duration::from_millis(250);

/// A port that is open until this is dropped. Like the frameworks' own, it is any free one.
pub(crate) struct ProbePort {
    pub port: u16,
    _answering: JoinSet<()>,
}

impl ProbePort {
    pub(crate) fn open(address: SocketAddr) -> io::Result<Self> {
        let socket = listener::bind(address)?;
        let (socket, mut answering) = (TcpListener::from_std(socket)?, JoinSet::new());
        let port = socket.local_addr()?.port();
        answering.spawn(async move {
            loop {
                match socket.accept().await {
                    // It fits any socket's buffer, so no caller can hold us up.
                    Ok((mut caller, _)) => drop(caller.write_all(GREETING).await),
                    Err(_) => tokio::time::sleep(BETWEEN_TRIES).await,
                }
            }
        });
        Ok(Self { port, _answering: answering })
    }
}

/// A new pod's NetworkPolicy takes a few seconds to apply, so it tries for a while.
pub(crate) async fn probe(peer: Peer, timeout: Duration) -> Probed {
    let (began, mut has_warned) = (Instant::now(), false);
    loop {
        let Err(why) = dial(peer.address, TRY_WITHIN.min(timeout)).await else {
            return Probed { peer, error: None };
        };
        if began.elapsed() >= timeout {
            return Probed { peer, error: Some(format!("{why}, for {}", text::duration(timeout))) };
        }
        if !std::mem::replace(&mut has_warned, true) {
            tracing::warn!("cannot reach machine {} at {} yet: {why}", peer.machine, peer.address);
        }
        tokio::time::sleep(BETWEEN_TRIES).await;
    }
}

async fn dial(address: SocketAddr, patience: Duration) -> Result<(), String> {
    let mut answer = [0; GREETING.len()];
    let exchange = async { TcpStream::connect(address).await?.read_exact(&mut answer).await };
    match tokio::time::timeout(patience, exchange).await {
        Ok(Ok(_)) if answer == *GREETING => Ok(()),
        Ok(Ok(_)) => Err("another program answers at that address".into()),
        Ok(Err(error)) => Err(error.kind().to_string()),
        Err(_) => Err("no answer".into()),
    }
}
