//! A real limit, in a cgroup v1 below this process's own.

use std::fs;
use std::path::PathBuf;

pub struct Cgroup(PathBuf);

impl Cgroup {
    pub fn new(controller: &str, file: &str, value: &str) -> Result<Self, String> {
        let membership = fs::read_to_string("/proc/self/cgroup").unwrap();
        let own = membership.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            controllers.split(',').any(|name| name == controller).then_some(path)
        });
        let own = own.ok_or(format!("there is no cgroup v1 for {controller}"))?;
        let folder =
            PathBuf::from(format!("/sys/fs/cgroup/{controller}{own}/paceline-test-{:x}", fastrand::u64(..)));
        fs::create_dir(&folder).map_err(|error| format!("cannot make a cgroup: {error}"))?;
        fs::write(folder.join(file), value).unwrap();
        Ok(Self(folder))
    }

    pub fn write(&self, file: &str, value: &str) {
        fs::write(self.0.join(file), value).unwrap();
    }

    pub fn read(&self, file: &str) -> String {
        fs::read_to_string(self.0.join(file)).unwrap()
    }

    /// For [`super::Job::wrapped_agent`].
    pub fn wrapper(&self) -> String {
        format!("echo $$ > {}/cgroup.procs && exec \"$@\"", self.0.display())
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::write(self.0.join("freezer.state"), "THAWED");
        let _ = fs::remove_dir(&self.0);
    }
}
