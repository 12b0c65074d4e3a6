//! This pod's addresses and ports.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};

use tokio::net::TcpSocket;

pub struct Interface {
    pub name: String,
    /// It is the interface's first address of its family, which is the only one that DGL sees.
    pub primary: bool,
}

/// Every address, with the name of its interface.
pub fn addresses() -> Vec<(String, IpAddr)> {
    let entries = nix::ifaddrs::getifaddrs().into_iter().flatten();
    let read = |entry: nix::ifaddrs::InterfaceAddress| {
        let address = entry.address?;
        let v4 = address.as_sockaddr_in().map(|address| address.ip().into());
        Some((entry.interface_name, v4.or_else(|| Some(address.as_sockaddr_in6()?.ip().into()))?))
    };
    entries.filter_map(read).collect()
}

pub fn interface_of(address: IpAddr, addresses: &[(String, IpAddr)]) -> Option<Interface> {
    let exact = addresses.iter().find(|(_, own)| *own == address);
    // All of 127.0.0.0/8 is the loopback interface's.
    let (name, _) =
        exact.or_else(|| addresses.iter().find(|(_, own)| address.is_loopback() && own.is_loopback()))?;
    let first = addresses.iter().find(|(other, own)| other == name && own.is_ipv4() == address.is_ipv4());
    Some(Interface { name: name.clone(), primary: first.is_some_and(|(_, first)| *first == address) })
}

/// Finds out by binding. Connecting would take a client's place at a DGL server, and hang its job.
pub fn check_free(address: SocketAddr) -> io::Result<()> {
    let socket = TcpSocket::new_v4()?;
    // As the server will, so that a connection that has just closed does not count.
    socket.set_reuseaddr(true)?;
    socket.bind(address)
}

/// From /proc, since a DGL server takes any connection for a trainer's.
pub(crate) fn listening_ports() -> Option<HashSet<u16>> {
    let table =
        |name| File::open(format!("/proc/net/{name}")).ok().map(|table| listeners(BufReader::new(table)));
    Some(table("tcp")?.chain(table("tcp6").into_iter().flatten()).collect())
}

/// The kernel lists them before the connections, of which there may be a great many.
fn listeners(table: impl BufRead) -> impl Iterator<Item = u16> {
    table.lines().skip(1).map_while(|row| {
        let row = row.ok()?;
        let mut fields = row.split_whitespace();
        let (local, state) = (fields.nth(1)?, fields.nth(1)?);
        u16::from_str_radix(local.rsplit(':').next()?, 16).ok().filter(|_| state == "0A")
    })
}
