//! A TCP listener that strangers cannot exhaust.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll};
use std::time::Duration;

use socket2::{Domain, Socket, Type};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::{Instant, Sleep};

/// How long a connection may stay without a valid report.
pub const PATIENCE: Duration = Duration::from_secs(10);

pub struct Listener {
    socket: TcpListener,
    max_connections: usize,
    /// Room for connections that have yet to prove themselves.
    strangers: Arc<Semaphore>,
    /// Each connection holds a receiver.
    open: watch::Sender<()>,
}

impl Listener {
    pub fn new(
        socket: std::net::TcpListener,
        max_connections: usize,
        max_strangers: usize,
    ) -> io::Result<Self> {
        let (socket, strangers) = (TcpListener::from_std(socket)?, Semaphore::new(max_strangers).into());
        Ok(Self { socket, max_connections, strangers, open: watch::Sender::new(()) })
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    /// Resolves once no connection is open.
    pub fn drained(&self) -> impl Future<Output = ()> + use<> {
        let open = self.open.clone();
        async move { open.closed().await }
    }

    /// The next connection within the limits. Others are closed at once.
    pub async fn next(&self) -> Connection {
        loop {
            let Ok((stream, peer)) = self.socket.accept().await else {
                // Out of file descriptors, most likely. Trying again at once would spin.
                tokio::time::sleep(Duration::from_millis(50)).await;
                continue;
            };
            let Ok(permit) = self.strangers.clone().try_acquire_owned() else { continue };
            if self.open.receiver_count() >= self.max_connections {
                continue;
            }
            let _ = stream.set_nodelay(true);
            let until = Instant::now() + PATIENCE;
            let lease = Lease {
                local: stream.local_addr().ok(),
                peer,
                accepted: std::time::Instant::now(),
                expiry: Mutex::new(Expiry { until, stranger: Some(permit) }).into(),
            };
            let expiry = Box::pin(tokio::time::sleep_until(until));
            return Connection { stream, lease, expiry, _open: self.open.subscribe() };
        }
    }
}

/// A listening socket, which needs no runtime yet. `[::]` is every address of both families.
pub fn bind(address: SocketAddr) -> io::Result<std::net::TcpListener> {
    let bound = bind_exactly(address).or_else(|error| match error.kind() {
        // The kernel may have no IPv6.
        kind if kind != io::ErrorKind::AddrInUse && address.ip().is_unspecified() => {
            bind_exactly((Ipv4Addr::UNSPECIFIED, address.port()).into())
        }
        _ => Err(error),
    });
    bound.map_err(|error| io::Error::new(error.kind(), format!("cannot listen on {address}: {error}")))
}

fn bind_exactly(address: SocketAddr) -> io::Result<std::net::TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_nonblocking(true)?;
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    // The kernel cuts it to its own limit.
    socket.listen(i32::MAX)?;
    Ok(socket.into())
}

/// A connection's right to stay.
#[derive(Clone)]
pub struct Lease {
    /// Our own address, as the peer dialed it.
    pub local: Option<SocketAddr>,
    pub peer: SocketAddr,
    pub accepted: std::time::Instant,
    expiry: Arc<Mutex<Expiry>>,
}

struct Expiry {
    until: Instant,
    stranger: Option<OwnedSemaphorePermit>,
}

impl Lease {
    pub fn renew(&self, duration: Duration) {
        let mut expiry = self.expiry.lock().unwrap_or_else(PoisonError::into_inner);
        expiry.until = Instant::now() + duration;
        expiry.stranger = None;
    }

    fn until(&self) -> Instant {
        self.expiry.lock().unwrap_or_else(PoisonError::into_inner).until
    }
}

/// Fails once its lease has run out.
pub struct Connection {
    stream: TcpStream,
    lease: Lease,
    expiry: Pin<Box<Sleep>>,
    _open: watch::Receiver<()>,
}

impl Connection {
    fn leased(&mut self, context: &mut Context<'_>) -> io::Result<Pin<&mut TcpStream>> {
        while self.expiry.as_mut().poll(context).is_ready() {
            let until = self.lease.until();
            if until <= self.expiry.deadline() {
                return Err(io::ErrorKind::TimedOut.into());
            }
            self.expiry.as_mut().reset(until);
        }
        Ok(Pin::new(&mut self.stream))
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.leased(context)?.poll_read(context, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.leased(context)?.poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

impl tonic::transport::server::Connected for Connection {
    type ConnectInfo = Lease;

    fn connect_info(&self) -> Lease {
        self.lease.clone()
    }
}
