//! The bridge and its links, made without iproute2.

use std::error::Error;
use std::net::Ipv4Addr;

use nix::net::if_::if_nametoindex;
use nix::sched::{CloneFlags, unshare};
use rtnetlink::{Handle, LinkBridge, LinkUnspec, LinkVeth};

use super::PREFIX_LENGTH;

const BRIDGE: &str = "bridge";
const INTERFACE: &str = "eth0";

type Outcome<T> = Result<T, Box<dyn Error>>;

pub(super) fn make_bridge() -> Result<(), String> {
    let made = on_this_thread(async {
        let here = connect()?;
        here.link().add(LinkBridge::new(BRIDGE).up().build()).execute().await?;
        here.link().set(LinkUnspec::new_with_name("lo").up().build()).execute().await?;
        // Some kernels have bridges and no veth.
        Ok(here.link().add(LinkVeth::new("probe0", "probe1").build()).execute().await?)
    });
    made.map_err(|error| format!("cannot create a bridge with veth links: {error}"))
}

/// Moves this process from the bridge's namespace to a new one that is linked to the bridge.
pub(super) fn plug_in(address: Ipv4Addr) -> Result<(), String> {
    let pid = std::process::id();
    let (outer, inner) = (format!("to{pid}"), format!("in{pid}"));
    let plugged = on_this_thread(async {
        // A netlink socket stays in the namespace that it was opened in.
        let (outside, bridge) = (connect()?, if_nametoindex(BRIDGE)?);
        outside.link().add(LinkVeth::new(&outer, &inner).build()).execute().await?;
        let port = LinkUnspec::new_with_name(&outer).controller(bridge).up();
        outside.link().set(port.build()).execute().await?;
        unshare(CloneFlags::CLONE_NEWNET)?;
        outside.link().set(LinkUnspec::new_with_name(&inner).setns_by_pid(pid).build()).execute().await?;

        let (inside, index) = (connect()?, if_nametoindex(inner.as_str())?);
        // From the IP address, so that the peers' ARP caches hold for a successor at that address.
        let hardware = [2, 0].into_iter().chain(address.octets()).collect();
        inside
            .link()
            .set(LinkUnspec::new_with_index(index).name(INTERFACE.to_owned()).address(hardware).build())
            .execute()
            .await?;
        inside.address().add(index, address.into(), PREFIX_LENGTH).execute().await?;
        for name in ["lo", INTERFACE] {
            inside.link().set(LinkUnspec::new_with_name(name).up().build()).execute().await?;
        }
        Ok(())
    });
    plugged.map_err(|error| format!("cannot give this machine the address {address}: {error}"))
}

fn connect() -> Outcome<Handle> {
    let (connection, handle, _) = rtnetlink::new_connection()?;
    tokio::spawn(connection);
    Ok(handle)
}

fn on_this_thread(work: impl Future<Output = Outcome<()>>) -> Outcome<()> {
    tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(work)
}
