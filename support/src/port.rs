//! Free ports that stay free.

use std::io;
use std::net::Ipv4Addr;

use tokio::net::TcpSocket;

/// A free port, kept from everyone but the server that is told of it.
///
/// The socket is bound and never listens. The kernel gives the port to no other program by chance,
/// while a server that sets SO_REUSEADDR, as those of torch and gRPC do, can listen on it.
pub struct Reservation {
    pub port: u16,
    _socket: TcpSocket,
}

impl Reservation {
    pub fn new() -> io::Result<Self> {
        let socket = TcpSocket::new_v4()?;
        socket.bind((Ipv4Addr::UNSPECIFIED, 0).into())?;
        socket.set_reuseaddr(true)?;
        Ok(Self { port: socket.local_addr()?.port(), _socket: socket })
    }
}
