//! What is known of the libraries that trainers use, whichever framework a job names.

use crate::Activity;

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
    "dump signal",
    "timeout watchdog detected operation",
    "collective operation timed out",
    "NCCL operation timed out",
    "nccl hit async error",
    "ncclRemoteError",
    "remote process exited",
    "Timed out waiting",
    "Socket Timeout",
    "errors_impl.UnavailableError",
    "JAX distributed service detected fatal errors",
];

/// NCCL's watchdog passes on the GPU's own errors in the same words as a peer's.
pub const OWN_ERRORS: &[&str] = &["CUDA error", "HIP error", "Cuda failure", "cuda error", "ECC error"];

/// What an error has in it if a GPU may be behind it.
pub const GPU_WORDS: &[&str] = &["GPU", "CUDA", "cuda", "CUBLAS", "cuDNN", "NCCL", "nccl", "ECC"];
/// Python's errors for a mistake in the code. Libraries report a device or a disk with others, mostly RuntimeError or OSError.
pub const LOGIC_ERRORS: &[&str] = &[
    "AssertionError",
    "AttributeError",
    "IndexError",
    "KeyError",
    "NameError",
    "NotImplementedError",
    "SyntaxError",
    "TypeError",
    "UnboundLocalError",
    "ValueError",
    "ZeroDivisionError",
];

/// What comes before the message of a native library that aborts.
pub const ABORT_PREFIXES: &[&str] = &["terminated with exception: ", "what():"];
/// The lines of a C++ backtrace.
pub const BACKTRACE: &[&str] = &["frame #", "Exception raised from "];

/// Our name for gloo's abort on a message of the wrong size.
pub const MISMATCH: &str = "the ranks' collectives do not match";
pub const SAME_COLLECTIVES: &str =
    "every rank must call the same collectives in the same order, with the same sizes";
/// The collectives to which every rank must give as many elements.
pub const EQUAL_SIZES: &[&str] = &["all_reduce", "broadcast", "reduce", "all_gather", "all_gather_base"];

pub const FAULTY_GPU: &str = "the GPU is faulty";

/// Text that explains itself: its marks, the name that we give it, and what to try.
pub const KNOWN_ERRORS: &[(&[&str], &str, &str)] = &[
    (
        &["CUDA out of memory", "CUDA error: out of memory", "CUDA_ERROR_OUT_OF_MEMORY", "HIP out of memory"],
        "the GPU is out of memory",
        "use a smaller batch, and check that no two ranks share a GPU",
    ),
    (
        &[
            "uncorrectable ECC error encountered",
            "uncorrectable NVLink error detected",
            "fallen off the bus",
            "GPU is lost",
        ],
        FAULTY_GPU,
        "look for an Xid in the node's kernel log, and drain the node",
    ),
    (
        &["Too many open files", "received 0 items of ancdata"],
        "the process has too many open files",
        "raise `ulimit -n`; if a DataLoader's tensors use them up, call torch.multiprocessing.set_sharing_strategy('file_system')",
    ),
    (&["op.preamble.length <= op.nbytes"], MISMATCH, SAME_COLLECTIVES),
    (
        &["Disk quota exceeded"],
        "a disk quota is used up",
        "remove old checkpoints, or ask for a larger quota",
    ),
    (
        &["Address already in use", "address already in use", "EADDRINUSE", "Cannot bind to"],
        "a port is in use",
        "find its owner with `ss -ltnp`; with hostNetwork it may be another pod on the node",
    ),
];

/// What a rank says when a worker of its own was killed.
pub const WORKER_KILLED: &[&str] = &["signal: Killed", "exited unexpectedly", "SIGKILL"];
/// torch's words for a loader's worker that got SIGBUS, as one does on a full /dev/shm.
pub const WORKER_BUS_ERROR: &str = "signal: Bus error";
/// torch follows this with an `errno` that may be stale.
pub const NO_SHM: &str = "unable to allocate shared memory";
/// Beside [`NO_SPACE`], these show that the file was in /dev/shm.
pub const IN_SHM: &[&str] = &["/dev/shm", "shared memory", "</torch_", "_multiprocessing.SemLock("];

/// What a write to a full disk gives. torch.save's words do not say why it failed.
pub const NO_SPACE: &str = "No space left on device";
pub const FAILED_WRITES: &[&str] = &[NO_SPACE, "unexpected pos ", "PytorchStreamWriter failed writing"];

/// A rank inside one of these is waiting for another, so it is a victim.
pub const WAITING_IN: &[&str] = &[
    "/torch/distributed/",
    "/torch/nn/parallel/",
    "/dgl/distributed/",
    "/jax/experimental/multihost_utils",
    "/tensorflow/python/eager/execute",
];

/// A rank inside this is in its backward pass.
pub const BACKWARD: &str = "/torch/autograd/";

/// The innermost frame of the user's own code, or else the innermost of all.
pub fn own_frame(frames: &[String]) -> Option<&String> {
    frames.iter().find(|frame| !is_librarys(frame)).or(frames.first())
}

/// The script has ended, and its Python waits in DGL's clean-up, for its threads or for its children.
pub fn is_exiting(frames: &[String]) -> bool {
    let handlers = [" in exit_client", " in _shutdown", " in _exit_function"];
    frames
        .last()
        .is_some_and(|outermost| is_librarys(outermost) && handlers.iter().any(|it| outermost.ends_with(it)))
}

/// A frame of the hook's, which says nothing of the script.
pub fn is_ours(frame: &str) -> bool {
    frame.contains("/python/paceline/_")
}

pub fn is_librarys(frame: &str) -> bool {
    frame.contains("/lib/python") || frame.contains("-packages/") || frame.starts_with('<')
}

/// The marks of each activity: in a library's frame, and in the name of a function of the user's. The first wins.
const ACTIVITIES: [(Activity, &[&str], &[&str]); 5] = [
    (Activity::Debugging, &["/bdb.py:", "/pydevd.py:", "/debugpy/server/api.py:", "/remote_pdb.py:"], &[]),
    (
        Activity::Compiling,
        &[
            "/_dynamo/convert_frame.py:",
            "/_inductor/compile_fx.py:",
            "/cpp_extension.py:",
            "/triton/compiler/",
            "/jax/_src/compiler.py:",
        ],
        &[],
    ),
    (
        Activity::Saving,
        &[
            "/torch/serialization.py:",
            "/torch/distributed/checkpoint/",
            "/orbax/checkpoint/",
            "/keras/src/saving/",
            "save_checkpoint",
            " in save_model",
            " in save_state",
            " in save_pretrained",
            " in save_file",
        ],
        &["save", "checkpoint"],
    ),
    (
        Activity::Evaluating,
        &[" in evaluat", " in predict", "/loops/evaluation_loop.py:", "/loops/prediction_loop.py:"],
        &["eval", "validat", "test", "predict", "infer", "generate"],
    ),
    (Activity::Loading, LOADERS, &[]),
];

/// Where a thread sends or copies something, or waits for a command that may.
const TRANSFERS: &[&str] = &["/http/client.py:", "/ssl.py:", "/shutil.py:", "/subprocess.py:"];

/// Where a rank waits for a batch.
pub const LOADERS: &[&str] = &["/torch/utils/data/dataloader.py:", "/dgl/distributed/dist_dataloader.py:"];
/// The outermost frame of a loader's worker that is its own.
pub const WORKER_LOOPS: &[&str] = &[" in _worker_loop", " in init_process"];

/// Where a loader's worker has nothing to do.
pub const IDLE_WORKER: &[&str] = &["/multiprocessing/queues.py:", "/multiprocessing/synchronize.py:"];

/// What a stack shows its rank to be doing.
pub fn activity(frames: &[String]) -> Activity {
    let shows = |frame: &String, library: &[&str], own: &[&str]| match frame.rsplit_once(" in ") {
        Some((_, function)) if !is_librarys(frame) => {
            function.split('_').any(|word| own.iter().any(|mark| word.starts_with(mark)))
        }
        _ => library.iter().any(|mark| frame.contains(mark)),
    };
    // At exit, a thread that waits on a queue has no work, whatever its name. One that copies or sends has.
    match frames.first().filter(|_| is_exiting(frames)) {
        Some(innermost) if innermost.contains("/threading.py:") => return Activity::Unknown,
        Some(_) if frames.iter().any(|frame| shows(frame, TRANSFERS, &["upload", "sync", "push"])) => {
            return Activity::Saving;
        }
        _ => {}
    }
    let found =
        ACTIVITIES.iter().find(|(_, library, own)| frames.iter().any(|frame| shows(frame, library, own)));
    found.map_or(Activity::Unknown, |(activity, ..)| *activity)
}

/// How Python's multiprocessing, torch, NCCL, CUDA and OpenMP name their shared memory.
pub const SHM_NAMES: &str = r"^(sem\.mp-\w{8}|psm_[0-9a-f]{8}|pym-\d+-\w+|torch_\d+_\d+(_\d+)?|nccl-\w{6}|cuda\.shm\.[0-9a-f.]+|__KMP_REGISTERED_LIB_[\d_]+)$";

/// No native library reads these variables as it is loaded, so a parked interpreter may get them late.
#[rustfmt::skip]
pub const LATE_VARIABLES: &[&str] = &[
    "MASTER_*", "PACELINE_*", "TORCHELASTIC_*", "PET_*", "GROUP_*", "ROLE_*", "SLURM_*", "JAX_*", "RANK",
    "WORLD_SIZE", "NODE_RANK", "MACHINE_ID", "NUM_MACHINES", "TF_CONFIG", "DGL_SERVER_ID", "DGL_NUM_CLIENT",
];
