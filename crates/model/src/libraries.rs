//! What is known of the libraries that trainers use, whichever framework a job names.

/// What a rank says when some other rank has gone.
pub const PEER_ERRORS: &[&str] = &[
    "Connection reset by peer",
    "Connection closed by peer",
    "Connection was likely closed",
    "Broken pipe",
    "DistNetworkError",
    "DistStoreError",
    "Watchdog caught collective operation timeout",
    "Process group watchdog thread terminated",
    "ncclRemoteError",
    "remote process exited",
    "Timed out waiting",
    "Socket Timeout",
    "errors_impl.UnavailableError",
    "JAX distributed service detected fatal errors",
];

/// Text that explains itself: its marks, the name that we give it, and what to try.
pub const KNOWN_ERRORS: &[(&[&str], &str, &str)] = &[
    (
        &["CUDA out of memory", "CUDA error: out of memory", "CUDA_ERROR_OUT_OF_MEMORY", "HIP out of memory"],
        "the GPU is out of memory",
        "use a smaller batch, and check that no two ranks share a GPU",
    ),
    (
        &["Address already in use", "address already in use", "EADDRINUSE", "Cannot bind to"],
        "a port is in use",
        "find its owner with `ss -ltnp`; with hostNetwork it may be another pod on the node",
    ),
];

/// What a rank says when a worker of its own was killed, and when one found no room in /dev/shm.
pub const WORKER_KILLED: &[&str] = &["signal: Killed", "exited unexpectedly", "SIGKILL"];
pub const WORKER_OUT_OF_SHM: &[&str] = &["Bus error", "No space left on device"];

/// A rank inside one of these is waiting for another, so it is a victim.
pub const WAITING_IN: &[&str] = &[
    "/torch/distributed/",
    "/torch/autograd/",
    "/torch/nn/parallel/",
    "/dgl/distributed/",
    "/jax/experimental/multihost_utils",
    "/tensorflow/python/eager/execute",
];

/// How Python's multiprocessing, torch, NCCL and CUDA name their shared memory.
pub const SHM_NAMES: &str =
    r"^(sem\.mp-\w{8}|psm_[0-9a-f]{8}|pym-\d+-\w+|torch_\d+_\d+(_\d+)?|nccl-\w{6}|cuda\.shm\.[0-9a-f.]+)$";

/// No native library reads these variables as it is loaded, so a parked interpreter may get them late.
#[rustfmt::skip]
pub const LATE_VARIABLES: &[&str] = &[
    "MASTER_*", "PACELINE_*", "TORCHELASTIC_*", "PET_*", "GROUP_*", "ROLE_*", "SLURM_*", "JAX_*", "RANK",
    "WORLD_SIZE", "NODE_RANK", "MACHINE_ID", "NUM_MACHINES", "TF_CONFIG", "DGL_SERVER_ID", "DGL_NUM_CLIENT",
];
