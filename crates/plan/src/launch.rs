//! What a framework asks for before any attempt, and what it is told of each.

use std::path::{Path, PathBuf};

use paceline_model::Assignment;

use crate::location::Location;
use crate::tpu_api::{Lookup, Node};

/// What a framework asks of the job and of this machine.
#[derive(Clone, Debug, Default)]
pub struct Needs {
    pub trainers: u32,
    /// Stands for torchrun's `--role`. It is 0 for the default.
    pub role: u64,
    /// Settings that every machine must agree on.
    pub settings: Vec<(&'static str, String)>,
    /// Why the size cannot change.
    pub fixed_size: Option<&'static str>,
    /// Why no machine can take another's slot.
    pub fixed_slots: Option<&'static str>,
    /// Its peers dial only ports that the user has named, so others may well be closed.
    pub has_given_ports: bool,
    /// It needs every machine's address.
    pub roster: bool,
    /// The ports that this machine's services listen on. The first is in the roster, and with none
    /// a free one is.
    pub ports: Vec<u16>,
    /// The address must be the first IPv4 address of an interface.
    pub primary_ipv4: bool,
    pub partition: Option<Partition>,
    /// Another job of this framework would use the same names in /dev/shm.
    pub own_shm: bool,
    /// A TPU to ask the API about before each attempt.
    pub tpu: Option<Lookup>,
    /// What is wrong with this machine in particular. It fails the checks.
    pub problems: Vec<String>,
    pub warnings: Vec<String>,
}

/// DGL's partition JSON.
#[derive(Clone, Debug)]
pub enum Partition {
    Local(PathBuf),
    Remote(Location),
}

impl Partition {
    pub fn url(&self) -> Option<&Location> {
        if let Self::Remote(url) = self { Some(url) } else { None }
    }

    /// Where it is read from.
    pub fn path(&self, stage_dir: &Path) -> PathBuf {
        match self {
            Self::Local(path) => path.clone(),
            Self::Remote(url) => url.copy_in(stage_dir),
        }
    }
}

/// Everything about one attempt on this machine.
pub struct Launch<'a> {
    pub assignment: &'a Assignment,
    pub job: &'a str,
    /// The network interface that has the assignment's address.
    pub interface: Option<&'a str>,
    /// For generated files.
    pub folder: &'a Path,
    pub stage_dir: &'a Path,
    /// The name of DGL's graph, once the checks have read it.
    pub graph: Option<&'a str>,
    /// The API's answer, if the framework asked for one.
    pub tpu: Option<&'a Node>,
}
