//! From a name to a TCP connection. The name is resolved afresh on each try.

use std::net::SocketAddr;
use std::time::Duration;

use paceline_plan::address::HostPort;
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::timeout;

const RESOLVE_TIMEOUT: Duration = Duration::from_secs(20);
/// A dead pod's address swallows packets. This allows for one lost SYN, and then asks DNS again.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(2500);
/// How long one address has before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(200);

/// In random order, and IPv4 first so that all machines come to advertise the same family.
pub(super) async fn resolve(target: &HostPort, ipv4_only: bool) -> Result<Vec<SocketAddr>, String> {
    let lookup = timeout(RESOLVE_TIMEOUT, tokio::net::lookup_host((target.host.as_str(), target.port))).await;
    let mut addresses: Vec<_> = match lookup {
        Ok(Ok(addresses)) => addresses.filter(|address| address.is_ipv4() || !ipv4_only).collect(),
        Ok(Err(error)) => return Err(format!("its name does not resolve ({error})")),
        Err(_) => return Err("DNS does not answer".into()),
    };
    fastrand::shuffle(&mut addresses);
    addresses.sort_by_key(SocketAddr::is_ipv6);
    Ok(addresses)
}

pub(super) async fn connect(addresses: Vec<SocketAddr>) -> Result<TcpStream, String> {
    let (mut untried, mut racing) = (addresses.into_iter(), JoinSet::new());
    let mut first_error = None;
    loop {
        if let Some(address) = untried.next() {
            racing.spawn(connect_to(address));
        }
        match timeout(HEAD_START, racing.join_next()).await {
            Ok(Some(Ok(Ok(stream)))) => return Ok(stream),
            Ok(Some(Ok(Err(error)))) => first_error = first_error.or(Some(error)),
            Ok(None) => {
                return Err(first_error.unwrap_or_else(|| "it has no IPv4 address, which DGL needs".into()));
            }
            Ok(Some(Err(_))) | Err(_) => {}
        }
    }
}

async fn connect_to(address: SocketAddr) -> Result<TcpStream, String> {
    let connected = timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await;
    let stream = connected.map_err(|_| format!("no answer from {address}"))?;
    let stream = stream.map_err(|error| format!("{} ({address})", error.kind()))?;
    // Dialing a closed port on one's own host now and then connects the socket to itself.
    if stream.local_addr().is_ok_and(|local| local == address) {
        return Err(format!("connection refused ({address})"));
    }
    let _ = stream.set_nodelay(true);
    Ok(stream)
}
