//! Each file in `tests/filetests` is an input, a command, and that command's output:
//!
//! ```text
//! ; command: codealign compile - -S -malign-loops=5
//! ;| the first line of the expected output
//! ```
//!
//! `just bless` writes the output that the commands give now.

use crate::support::{Folder, Suite, repository, succeed};
use std::fs;

pub fn add(suite: &mut Suite) {
    for path in
        fs::read_dir(repository("tests/filetests")).unwrap().map(|entry| entry.unwrap().path())
    {
        suite.test(format!("filetests::{}", path.file_stem().unwrap().display()), &[], move || {
            let old = fs::read_to_string(&path).unwrap();
            let mut new = String::new();
            for line in old.lines().filter(|line| !line.starts_with(";|")) {
                new += &format!("{line}\n");
                if let Some(command) = line.strip_prefix("; command: ") {
                    let output = succeed(
                        Folder::new().command(command).stdin(fs::File::open(&path).unwrap()),
                    );
                    new.extend(
                        output
                            .lines()
                            .map(|line| format!(";| {line}").trim_end().to_owned() + "\n"),
                    );
                }
            }
            if std::env::var_os("CODEALIGN_BLESS").is_some() {
                return fs::write(&path, new).unwrap();
            }
            assert!(old.contains(";|") && old == new, "{} is now:\n{new}", path.display());
        });
    }
}
