//! The commands of the README and the guides, as they are written. Those for Kubernetes are in `cluster`.

use crate::harness::*;

/// A folder that has the examples, for a user who has installed Paceline and this environment.
struct Reader(Job);

impl Reader {
    fn with_python(name: &str) -> Result<Self, String> {
        tool("jq")?;
        let programs = std::path::Path::new(PACELINE).parent().unwrap();
        let path = format!(
            "{}:{}:{}",
            programs.display(),
            python_env(name)?.display(),
            std::env::var("PATH").unwrap()
        );
        let job = Job::isolated(1)?.with_python(name)?.env("PATH", &path);
        std::os::unix::fs::symlink(repository("examples"), job.path("examples")).unwrap();
        Ok(Self(job.env("PACELINE_AGENT_IMAGE", "registry.example/paceline:1")))
    }

    fn start(&self, command: &str) -> Process {
        self.0.start(self.0.in_the_network("bash").args(["-ec", command]))
    }

    /// In a second terminal.
    #[track_caller]
    fn run_beside(&self, job: &Process, command: &str) -> String {
        self.start(&format!("export TMPDIR={}\n{command}", job.folder.display())).ends(0, &[])
    }
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn moving_from_torchrun() {
    let (reader, block) = (or_skip!(Reader::with_python("older")), |start| guide_command("torchrun", start));
    reader.start(&command_in("README.md", "paceline-agent torchrun")).ends(0, &["done: rank 1"]);

    let mut job =
        reader.start(&block("paceline-agent torchrun --nproc").replace("--pause 0.1", "--pause 0.02"));
    job.wait_for("step 30 loss");
    assert_has(&reader.run_beside(&job, &block("paceline-agent status")), &["At step "]);
    reader.run_beside(&job, &block("kill"));
    let log = job.ends(0, &[&block("warning:"), "done: rank 1"]);
    assert_ne!(words_after(&log, "starting at step ")[1], "0");

    reader.start(&block("PACELINE_HANG_TIMEOUT")).ends(0, &["done: rank 1"]);
    reader.start(&block("paceline local")).ends(0, &["done: rank 3"]);

    reader.0.write("train.py", "import os; print('one of', os.environ['WORLD_SIZE'])");
    let on_each = block("paceline-agent torchrun --nnodes").replace("node0", "127.0.0.1");
    for mut agent in [reader.start(&on_each), reader.start(&on_each)] {
        agent.ends(0, &["one of 16"]);
    }
}

#[test]
#[ignore = "needs Transformers: run `make test`"]
fn trainer_on_spot_machines() {
    let reader = or_skip!(Reader::with_python("older"));
    let mut job = reader.start(&guide_command("spot", "paceline local"));
    job.wait_for("'loss'");
    reader.run_beside(&job, &guide_command("spot", "trainer="));
    let log = job.wait_for("the training resumes from");
    assert_eq!(
        words_after(&log, "the ranks have saved step ").last(),
        words_after(&log, "from out/checkpoint-").first()
    );
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn a_job_that_hangs() {
    let (reader, block) = (or_skip!(Reader::with_python("older")), |start| guide_command("hangs", start));
    let mut job = reader.start(&block("paceline-agent run"));
    job.wait_for("step 30 loss");
    assert_has(&reader.run_beside(&job, &block("paceline-agent status")), &["At step "]);
    assert_has(&reader.run_beside(&job, &block("paceline-agent stacks")), &["train.py:"]);
    reader.run_beside(&job, &block("kill"));
    assert_has(&job.wait_for("attempt 1 starts"), &["no progress for", "rank 1 (machine 0)"]);
}

#[test]
#[ignore = "needs DGL: run `make test`"]
fn dgl_on_one_machine() {
    let (reader, block) = (or_skip!(Reader::with_python("dgl")), |start| guide_command("dgl", start));
    reader.start(&block("python3 examples")).ends(0, &[]);
    reader.start(&block("paceline local")).ends(0, &["rank 1 is beside partition 1", "the job succeeded"]);
    reader.start(&block("paceline inject")).ends(0, &["/paceline/agent"]);
}

#[test]
fn the_commands_for_clouds_make_manifests() {
    let job = Job::new(1).env("PACELINE_AGENT_IMAGE", "registry.example/paceline:1");
    for (guide, words) in
        [("spot", ["gke-spot", "PACELINE_AUTO_RESUME"]), ("dgl", ["kind: TFJob", "claimName: graph-data"])]
    {
        let command =
            guide_command(guide, "paceline up").replace("paceline up", &format!("{PACELINE} print"));
        job.start(job.on_host(0, "bash").args(["-c", &command])).ends(0, &words);
    }
}

#[test]
fn every_link_in_the_manual_leads_somewhere() {
    let pages = ["", "docs", "docs/guides", "docs/internals"]
        .into_iter()
        .flat_map(|folder| repository(folder).read_dir().unwrap());
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.replace(|letter: char| !letter.is_alphanumeric() && !"-_".contains(letter), "")
    };
    let mut broken = Vec::new();
    for page in pages.map(|it| it.unwrap().path()).filter(|it| it.extension() == Some("md".as_ref())) {
        let text = std::fs::read_to_string(&page).unwrap();
        for link in text.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0)) {
            let (file, wanted) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_anchor =
                |text: String| text.lines().any(|line| line.starts_with('#') && anchor(line) == wanted);
            if !(target.exists()
                && (wanted.is_empty() || std::fs::read_to_string(&target).is_ok_and(has_anchor)))
            {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert_eq!(broken, [""; 0]);
}
