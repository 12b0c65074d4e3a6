//! Who is at the other end of a connection, where no token can tell.

use std::collections::HashMap;
use std::net::{SocketAddr, UdpSocket};
use std::time::Instant;

use paceline_model::{JobStatus, MachineStatus, Trouble};
use paceline_support::listener::Lease;
use procfs::ProcResult;
use procfs::net::TcpNetEntry;
use tokio::sync::Mutex;

/// The user of each socket here, by its own address and its peer's.
type Users = HashMap<[SocketAddr; 2], u32>;

/// One of the kernel's lists of sockets. To read it takes milliseconds, even if it is empty.
struct Table {
    read: fn() -> ProcResult<Vec<TcpNetEntry>>,
    /// With the time of its reading, so that connections that come together share one.
    last: Mutex<Option<(Instant, Users)>>,
}

static IPV4: Table = Table { read: procfs::net::tcp, last: Mutex::const_new(None) };
static IPV6: Table = Table { read: procfs::net::tcp6, last: Mutex::const_new(None) };

/// The user who dialed, if that was on this host.
pub(super) async fn local_user(lease: &Lease) -> Option<u32> {
    // Only an address of our own can be bound.
    let mut address = lease.peer;
    address.set_port(0);
    UdpSocket::bind(address).ok()?;
    // A socket of IPv6 can dial an address of IPv4 too.
    match IPV4.user(lease).await {
        None => IPV6.user(lease).await,
        found => found,
    }
}

impl Table {
    async fn user(&'static self, lease: &Lease) -> Option<u32> {
        let mut last = self.last.lock().await;
        if last.as_ref().is_none_or(|(read, _)| *read <= lease.accepted) {
            let read = || users((self.read)().unwrap_or_default());
            *last = Some((Instant::now(), tokio::task::spawn_blocking(read).await.ok()?));
        }
        last.as_ref()?.1.get(&[lease.peer, lease.local?].map(plain)).copied()
    }
}

fn users(sockets: Vec<TcpNetEntry>) -> Users {
    // A socket that its process has closed has no inode, and is listed as root's.
    let held = sockets.into_iter().filter(|socket| socket.inode != 0);
    held.map(|socket| ([socket.local_address, socket.remote_address].map(plain), socket.uid)).collect()
}

fn plain(address: SocketAddr) -> SocketAddr {
    (address.ip().to_canonical(), address.port()).into()
}

/// Root could read our memory anyway, and `kubectl port-forward` dials as root.
pub(super) fn is_owner(user: u32) -> bool {
    user == 0 || user == nix::unistd::geteuid().as_raw()
}

/// For a stranger: states and numbers, as in the metrics, and nothing that the job wrote.
pub(super) fn without_text(mut status: JobStatus, hint: &str) -> JobStatus {
    // An agent that knows the run's id counts as one of its machines.
    status.run = None;
    status.failures_mut().for_each(|it| *it = it.without_text().with_hint(hint));
    status.findings.iter_mut().for_each(|finding| finding.text = finding.kind.in_general().into());
    status.hook.clear();
    status.stragglers.iter_mut().for_each(|straggler| straggler.node = None);
    for machine in &mut status.machines {
        let mut concerns = std::mem::take(&mut machine.concerns);
        concerns.iter_mut().for_each(|concern| concern.text = concern.kind.in_general().into());
        *machine = MachineStatus {
            state: machine.state,
            concerns,
            ..MachineStatus::missing(machine.id, machine.slot)
        };
    }
    // A summary has no machines to find it from.
    let is_grave = status.trouble.take().map(|it| it.grave);
    status.find_trouble();
    status.trouble =
        status.trouble.or(is_grave.map(|grave| Trouble { grave, text: "it needs a look".into() }));
    status
}
