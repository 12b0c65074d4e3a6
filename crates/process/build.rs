//! Embeds the Python package, and takes the hook's protocol from it.

use std::path::Path;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    let (root, out) = (Path::new("../../python").canonicalize()?, env::var_os("OUT_DIR").unwrap_or_default());
    let mut sources = String::new();
    for top in ["sitecustomize.py", "paceline"].map(|name| root.join(name)) {
        println!("cargo::rerun-if-changed={}", top.display());
        for entry in walkdir::WalkDir::new(top).sort_by_file_name() {
            let path = entry?.into_path();
            if let Ok(name) = path.strip_prefix(&root)
                && path.extension().is_some_and(|it| it == "py")
            {
                sources += &format!("({:?}, include_str!({path:?})),", Path::new("python").join(name));
            }
        }
    }
    let (mut slots, mut news) = (String::new(), String::new());
    for line in fs::read_to_string(root.join("paceline/_hook/protocol.py"))?.lines() {
        match line.trim().split_once(" = ") {
            Some((name, text)) if text.starts_with('"') => {
                news += &format!("pub(crate) const {name}: &str = {text};")
            }
            Some((name, number)) => {
                let words = name.split('_').filter_map(|word| word.split_at_checked(1));
                slots.extend(words.map(|(first, rest)| first.to_owned() + &rest.to_lowercase()));
                slots += &format!(" = {number},");
            }
            None => {}
        }
    }
    let code = format!(
        "pub(crate) const SOURCES: &[(&str, &str)] = &[{sources}];
        #[derive(Clone, Copy)] pub(crate) enum Slot {{ {slots} }}
        pub(crate) mod news {{ {news} }}"
    );
    fs::write(Path::new(&out).join("python.rs"), code)
}
