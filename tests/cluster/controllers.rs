//! The same stories under each controller. Those that the cluster lacks are in [`with_real`].

use serde_json::{Value, json};

use super::space::Space;
use super::tfjob_operator::Operator;
use crate::harness::*;

const TRAINS: &str =
    "echo rank $RANK of $WORLD_SIZE in attempt $PACELINE_ATTEMPT; [ $PACELINE_ATTEMPT = 2 ] || sleep 600";
const FAILS: &str = "if [ $RANK = 1 ]; then echo no data here >&2; exit 7; fi; sleep 600";

/// Gives a workload of two pods that run this command, less its metadata.
type Workload = fn(&Space, Value) -> Value;

fn template(space: &Space, container: &str, command: Value) -> Value {
    json!({"spec": {"containers": [{"name": container, "image": space.busybox, "command": command}]}})
}

fn tfjob(space: &Space, command: Value) -> Value {
    let workers = json!({"replicas": 2, "template": template(space, "tensorflow", command)});
    json!({"apiVersion": "kubeflow.org/v1", "kind": "TFJob", "spec": {"tfReplicaSpecs": {"Worker": workers}}})
}

struct Story<'a> {
    space: &'a Space,
    stand_in: Option<Operator<'a>>,
    up: Process,
}

impl<'a> Story<'a> {
    fn begin(space: &'a Space, mut workload: Value, options: &str) -> Self {
        let stand_in = (workload["kind"] == "TFJob").then(|| Operator::install(space));
        workload["metadata"]["name"] = "j".into();
        space.scratch.write("job.json", &workload.to_string());
        space.run("paceline down --name j");
        let up = space.start(&format!("paceline up --follow -f job.json --shutdown-grace 5s {options}"));
        Self { space, stand_in, up }
    }

    #[track_caller]
    fn until(&mut self, is_there: impl Fn(&mut Process) -> bool) {
        let is_there = || is_there(&mut self.up) || self.up.has_exited();
        match &self.stand_in {
            Some(operator) => operator.run_until(is_there),
            None => until("the job gets that far", is_there),
        }
    }

    #[track_caller]
    fn await_attempt(&mut self, attempt: u32) {
        let words = format!(" of 2 in attempt {attempt}\n");
        self.until(|up| up.log().matches(&words).count() == 2);
        self.up.wait_for_times(&words, 2);
    }

    fn pod_of_rank(&self, rank: u32) -> String {
        let pods = self.space.run("kubectl get pods --field-selector status.phase=Running -o name");
        let is_it = |pod: &&str| {
            self.space.run(&format!("kubectl logs {pod}")).contains(&format!("rank {rank} of 2 in "))
        };
        pods.lines().find(is_it).unwrap().into()
    }

    fn pods_made(&self) -> usize {
        self.space.list("events --field-selector reason=Scheduled").len()
    }

    #[track_caller]
    fn ends(&mut self, code: i32, saying: &str) {
        self.until(Process::has_exited);
        self.up.ends(code, &[saying]);
    }
}

fn shell(script: &str) -> Value {
    json!(["sh", "-c", script])
}

fn each_story(space: &Space, workload: Workload) {
    each_story_losing(space, workload, [1, 0]);
}

/// The count of all pods ever made shows that only the lost ones were replaced, and that no verdict was retried.
fn each_story_losing(space: &Space, workload: Workload, ranks: [u32; 2]) {
    let mut story = Story::begin(space, workload(space, shell(TRAINS)), "");
    for (attempt, lost) in (0..).zip(ranks) {
        story.await_attempt(attempt);
        space.run(&format!("kubectl delete {} --wait=false", story.pod_of_rank(lost)));
    }
    story.ends(0, " j succeeded");
    assert_eq!(story.pods_made(), 4);

    let mut story = Story::begin(space, workload(space, shell(FAILS)), "--max-restarts 1");
    story.ends(7, "machine 1, trainer rank 1: exited with code 7");

    let mut story = Story::begin(space, workload(space, shell(TRAINS)), "");
    story.await_attempt(0);
    let _ = space.try_run(&format!("kubectl exec {} -- kill -INT 1", story.pod_of_rank(1)));
    story.ends(130, "cancelled");
    assert_eq!(story.pods_made(), 8);
}

#[test]
#[ignore = "needs Kubernetes: run `make test-cluster`"]
fn a_tfjob_outlives_its_pods_and_its_verdicts_are_final() {
    each_story(&or_skip!(Space::on_own_node()), tfjob);
}

#[test]
#[ignore = "needs Kubernetes: run `make test-cluster`"]
fn a_tfjob_fails_for_its_init_container() {
    let space = or_skip!(Space::on_own_node());
    let mut job = tfjob(&space, shell(TRAINS));
    job["spec"]["tfReplicaSpecs"]["Worker"]["template"]["spec"]["initContainers"] =
        template(&space, "fetch", shell("exit 200"))["spec"]["containers"].take();
    let mut story = Story::begin(&space, job, "");
    story.ends(2, "init container fetch failed 3 times");
    assert_eq!(story.pods_made(), 2);
}

#[test]
#[ignore = "needs Kubernetes: run `make test-cluster`"]
fn under_a_job_each_pod_has_a_backoff_of_its_own() {
    let space = or_skip!(Space::new());
    let spec = json!({"parallelism": 2, "template": template(&space, "t", shell(TRAINS))});
    let mut story = Story::begin(&space, json!({"apiVersion": "batch/v1", "kind": "Job", "spec": spec}), "");
    for (attempt, lost) in [(0, 1), (1, 0)] {
        story.await_attempt(attempt);
        space.run(&format!("kubectl delete {} --wait=false", story.pod_of_rank(lost)));
    }
    story.ends(0, "backing off");
    assert_eq!(words_after(&story.up.log(), "and replaces it "), ["10s", "10s"]);
}

/// `make test-cluster` runs these only when it is given controllers.
mod with_real {
    use std::sync::Mutex;

    use super::*;

    /// An exclusive JobSet keeps every other off the node.
    static JOB_SETS: Mutex<()> = Mutex::new(());

    fn space_with(resources: &str) -> Result<Space, String> {
        let space = Space::new()?;
        space
            .has_controller(resources)
            .then_some(space)
            .ok_or(format!("the cluster has no controller of {resources}"))
    }

    fn pytorchjob(space: &Space, command: Value) -> Value {
        let one = json!({"replicas": 1, "template": template(space, "pytorch", command)});
        json!({"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "spec": {"pytorchReplicaSpecs": {"Master": one, "Worker": one}}})
    }

    fn job_set(space: &Space, command: Value) -> Value {
        let job = json!({"spec": {"parallelism": 2, "template": template(space, "t", command)}});
        json!({"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet", "spec": {"replicatedJobs": [{"name": "w", "template": job}]}})
    }

    fn under_torchrun(command: &Value) -> Value {
        [&["torchrun", "--no-python"].map(Value::from), &command.as_array().unwrap()[..]].concat().into()
    }

    #[test]
    #[ignore = "needs Kubeflow's operator: see docs/testing.md"]
    fn a_pytorchjob() {
        each_story(&or_skip!(space_with("pytorchjobs")), pytorchjob);
    }

    #[test]
    #[ignore = "needs Kubeflow's operator: see docs/testing.md"]
    fn an_elastic_pytorchjob_with_a_master_and_etcd() {
        let elastic: Workload = |space, command| {
            let mut job = pytorchjob(space, under_torchrun(&command));
            job["spec"]["elasticPolicy"] =
                json!({"rdzvBackend": "etcd", "rdzvHost": "etcd", "nProcPerNode": 1});
            job
        };
        each_story(&or_skip!(space_with("pytorchjobs")), elastic);
    }

    #[test]
    #[ignore = "needs Kubeflow's operator: see docs/testing.md"]
    fn a_jaxjob() {
        let space = or_skip!(space_with("jaxjobs"));
        let workers =
            json!({"replicas": 2, "template": template(&space, "jax", shell("echo is $JAX_PROCESS_ID"))});
        let job = json!({"apiVersion": "kubeflow.org/v1", "kind": "JAXJob", "spec": {"jaxReplicaSpecs": {"Worker": workers}}});
        Story::begin(&space, job, "").up.ends(0, &["platform JAXJob", "] is 0", "] is 1"]);
    }

    #[test]
    #[ignore = "needs Kubeflow's operator: see docs/testing.md"]
    fn a_tfjob_whose_every_pod_is_killed_again_and_again_is_ended() {
        let space = or_skip!(space_with("tfjobs"));
        let mut story =
            Story::begin(&space, tfjob(&space, shell("touch /dev/shm/up; sleep 600")), "--max-restarts 0");
        // As under cgroup v2, where a want of memory kills the agent too.
        let kill = "kubectl get pods -o jsonpath='{..containerStatuses[?(@.state.running)].containerID}' | \
                    xargs -rn1 basename | xargs -rn1 ctr -n k8s.io task kill --all --signal KILL";
        story.until(|_| {
            let _ = space.try_run(kill);
            false
        });
        story.up.ends(1, &["every pod is killed again and again"]);
        space.wait_for("kubectl get tfjob j", "Failed");
    }

    #[test]
    #[ignore = "needs JobSet: see docs/testing.md"]
    fn a_job_set_with_an_exclusive_topology() {
        let _turn = JOB_SETS.lock();
        let exclusive: Workload = |space, command| {
            let mut set = job_set(space, command);
            set["metadata"]["annotations"] =
                json!({"alpha.jobset.sigs.k8s.io/exclusive-topology": "kubernetes.io/hostname"});
            set
        };
        each_story(&or_skip!(space_with("jobsets")), exclusive);
    }

    #[test]
    #[ignore = "needs Kubeflow Trainer: see docs/testing.md"]
    fn a_train_job() {
        let _turn = JOB_SETS.lock();
        let space = or_skip!(space_with("trainjobs"));
        space.run(
            "sed \"s|registry.example/paceline:.*|$PACELINE_AGENT_IMAGE|\" $REPOSITORY/images/trainer-runtime.yaml | kubectl apply -f -",
        );
        let train_job: Workload = |space, command| {
            let trainer = json!({"numNodes": 2, "numProcPerNode": 1, "image": space.busybox, "command": under_torchrun(&command)});
            let spec = json!({"runtimeRef": {"name": "paceline-torch"}, "trainer": trainer});
            json!({"apiVersion": "trainer.kubeflow.org/v1alpha1", "kind": "TrainJob", "spec": spec})
        };
        each_story(&space, train_job);

        // With no `inject`, naming the runtime is enough.
        let mut job = train_job(&space, shell("echo one of $WORLD_SIZE"));
        job["metadata"]["name"] = "plain".into();
        space.create(&job);
        space.wait_for("kubectl get trainjob plain", "Complete");
        assert_has(&space.run("paceline status plain"), &["the job succeeded"]);
    }

    #[test]
    #[ignore = "needs LeaderWorkerSet: see docs/testing.md"]
    fn a_leader_worker_set() {
        let set: Workload = |space, command| {
            let spec =
                json!({"leaderWorkerTemplate": {"size": 2, "workerTemplate": template(space, "t", command)}});
            json!({"apiVersion": "leaderworkerset.x-k8s.io/v1", "kind": "LeaderWorkerSet", "spec": spec})
        };
        let space = or_skip!(space_with("leaderworkersets"));
        each_story_losing(&space, set, [1, 1]);

        // Pod 0 owns the others, so they go with it and the job begins anew.
        let mut story = Story::begin(&space, set(&space, shell(TRAINS)), "");
        story.await_attempt(0);
        space.run("kubectl delete pod j-0 --wait=false");
        story.up.wait_for_times(" of 2 in attempt 0\n", 4);
    }

    #[test]
    #[ignore = "needs Kueue: see docs/testing.md"]
    fn a_job_in_kueues_queue() {
        let space = or_skip!(space_with("clusterqueues"));
        let quota = json!([{"name": space.name, "resources": [{"name": "pods", "nominalQuota": 2}]}]);
        for (kind, name, spec) in [
            ("ResourceFlavor", &*space.name, json!({})),
            (
                "ClusterQueue",
                &space.name,
                json!({"namespaceSelector": {}, "resourceGroups": [{"coveredResources": ["pods"], "flavors": quota}]}),
            ),
            ("LocalQueue", "team", json!({"clusterQueue": space.name})),
        ] {
            space.create(&json!({"apiVersion": "kueue.x-k8s.io/v1beta2", "kind": kind, "metadata": {"name": name}, "spec": spec}));
        }
        let queued: Workload = |space, command| {
            let spec = json!({"parallelism": 2, "template": template(space, "t", command)});
            json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"labels": {"kueue.x-k8s.io/queue-name": "team"}}, "spec": spec})
        };
        each_story(&space, queued);
        assert_eq!(space.list("workloads.kueue.x-k8s.io").len(), 1);
    }
}
