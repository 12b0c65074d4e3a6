//! Embeds the Python package.

use std::path::Path;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    let root = Path::new("../../python").canonicalize()?;
    let mut code = String::from("const SOURCES: &[(&str, &str)] = &[\n");
    for top in ["sitecustomize.py", "paceline"].map(|name| root.join(name)) {
        println!("cargo::rerun-if-changed={}", top.display());
        for entry in walkdir::WalkDir::new(top).sort_by_file_name() {
            let path = entry?.into_path();
            if let Ok(name) = path.strip_prefix(&root)
                && path.extension().is_some_and(|it| it == "py")
            {
                code += &format!("({:?}, include_str!({path:?})),\n", Path::new("python").join(name));
            }
        }
    }
    fs::write(Path::new(&env::var_os("OUT_DIR").unwrap_or_default()).join("sources.rs"), code + "];")
}
