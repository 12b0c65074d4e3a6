//! /dev/shm, which a job may share with others.

use crate::dgl_stand_ins::dgl;
use crate::harness::*;

/// Maps each file that it is given, makes the last word a file, and stays.
const HOLDER: &str = "import mmap, os, sys, time
def mapped(name):
    with open('/dev/shm/' + name, 'a+b') as file:
        file.truncate(9)
        return mmap.mmap(file.fileno(), 0)
kept = [mapped(name) for name in sys.argv[1:-1]]
open(sys.argv[-1], 'w')
while not os.path.exists('end'): time.sleep(0.02)
";

#[test]
#[ignore = "needs namespaces: run `make test`"]
fn a_dead_attempts_shared_memory_is_removed_and_nothing_else() {
    let server = "[ $PACELINE_ATTEMPT = 1 ] && hold
        exec python3 hold.py toy toy_node_map toytoy_0_csc_data node~_N~x-kvdata- sem.mp-abcd1234 toy_node_old up";
    let trainer = "[ $PACELINE_ATTEMPT = 1 ] && { echo left: $(ls /dev/shm).; exit 0; }
        gate holding; touch /dev/shm/{toyota,torch_ckpt.pt}
        python3 hold.py data-set torch_3_4 mapped & python3 named.py & gate mapped; gate named; exit 1";
    let job = dgl(or_skip!(Job::isolated(1)), 1, server, trainer);
    job.write("hold.py", HOLDER);
    job.write(
        "named.py",
        "import time\nfrom multiprocessing import resource_tracker, shared_memory\nresource_tracker.register = print\n\
         kept = shared_memory.SharedMemory('any-name', True, 9)\nopen('named', 'w')\ntime.sleep(600)\n",
    );
    // A file from before; and in another PID namespace one that is held, one that we share, and one that is closed for now.
    let neighbour = "touch /dev/shm/toy_node_old
        (until [ -e up ]; do sleep 0.02; done; touch /dev/shm/psm_0123abcd; exec python3 hold.py torch_1_2 torch_3_4 holding) &
        unshare --pid --fork --mount-proc \"$@\"; code=$?; touch end; wait; exit $code";
    let left = "left: data-set psm_0123abcd torch_1_2 torch_3_4 torch_ckpt.pt toy_node_old toyota.";
    job.wrapped_agent(0, neighbour).ends(0, &[left]);
}

#[test]
#[ignore = "needs namespaces: run `make test`"]
fn a_neighbours_semaphore_is_left_alone() {
    let job = or_skip!(Job::isolated(1))
        .shell("touch up; gate holding; [ $PACELINE_ATTEMPT = 1 ] && echo left: $(ls /dev/shm)");
    let neighbour = "import multiprocessing, os, time\nlock = multiprocessing.get_context('spawn').Lock()\nopen('holding', 'w')\nwhile not os.path.exists('end'): time.sleep(0.02)";
    job.write("neighbour.py", neighbour);
    let mut agent = job.wrapped_agent(
        0,
        "(until [ -e up ]; do sleep 0.02; done; python3 neighbour.py) &\n\"$@\"; touch end; wait",
    );
    agent.ends(0, &["left: sem.mp-"]);
}

/// Runs a second DGL job, behind `prefix`, while a first one holds its features in the same /dev/shm.
fn beside_another_dgl_job(prefix: &str) -> Result<(Job, Process), String> {
    let trainer = "echo $NAME > /dev/shm/feat-kvdata-; touch $NAME; [ $NAME = second ] || gate end
        echo $NAME reads $(cat /dev/shm/feat-kvdata- /dev/shm/data/set); rm /dev/shm/feat-kvdata-";
    let job = dgl(Job::isolated(1)?, 1, "hold", trainer);
    let both = format!(
        "mkdir /dev/shm/data; echo data > /dev/shm/data/set; NAME=first \"$@\" &
         until [ -e first ]; do sleep 0.02; done
         NAME=second {prefix} \"$@\"; echo second exits $?; touch end; wait $! && echo left: $(ls /dev/shm)."
    );
    let agents = job.wrapped_agent(0, &both);
    Ok((job, agents))
}

#[test]
#[ignore = "needs namespaces: run `make test`"]
fn a_second_dgl_job_on_a_node_gets_its_own_with_or_without_privileges() {
    for prefix in ["", "unshare --map-user=1000 --map-group=1000"] {
        let (_job, mut agents) = or_skip!(beside_another_dgl_job(prefix));
        agents.ends(
            0,
            &["first reads first data", "second reads second data", "second exits 0", "left: data."],
        );
    }
}

#[test]
#[ignore = "needs namespaces: run `make test`"]
fn where_that_is_forbidden_the_second_is_refused() {
    let forbid = "unshare -Ur sh -c 'for kind in user mnt; do echo 0 > /proc/sys/user/max_${kind}_namespaces; done; exec \"$@\"' -";
    let (_job, mut agents) = or_skip!(beside_another_dgl_job(forbid));
    agents.ends(0, &["another DGL job uses this /dev/shm", "second exits 2", "first reads first data"]);
}
