//! Checks a git revision out in a folder of ours. The user's repository is only read.

use super::Side;
use crate::Scratch;
use crate::process::last_words;
use anyhow::{Context, Result, ensure};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

fn git(folder: &Path, arguments: &[&dyn AsRef<OsStr>]) -> Result<Vec<u8>> {
    let mut command = Command::new("git");
    // In a hook these name the user's own repository, whatever the folder is.
    command.env_remove("GIT_DIR").env_remove("GIT_WORK_TREE").env_remove("GIT_INDEX_FILE");
    command.arg("-C").arg(folder).args(arguments.iter().map(|it| it.as_ref()));
    let ended = command.output().context("cannot start git")?;
    ensure!(ended.status.success(), "git failed{}", last_words(&ended.stderr));
    Ok(ended.stdout)
}

fn git_line(arguments: &[&dyn AsRef<OsStr>]) -> Result<PathBuf> {
    let line = git(".".as_ref(), arguments)?;
    Ok(OsStr::from_bytes(line.strip_suffix(b"\n").unwrap_or(&line)).into())
}

impl Side {
    /// The folder called `name`. If there is none, the current folder as it is in that revision.
    pub fn find(name: &Path, scratch: &Scratch) -> Result<Self> {
        if name.is_dir() {
            return Ok(Self { name: name.into(), folder: name.into() });
        }
        let revision = format!("{}^{{commit}}", name.display());
        let commit = git_line(&[&"rev-parse", &"--verify", &"--end-of-options", &revision])
            .with_context(|| {
                format!("{}: with --build, each side is a folder or a git revision that has been fetched", name.display())
            })?;
        let repository = git_line(&[&"rev-parse", &"--show-toplevel"])?;
        let checkout = tempfile::tempdir_in(scratch.folder())?.keep();
        check_out(&repository, commit.as_ref(), &checkout)?;
        let within = git_line(&[&"rev-parse", &"--show-prefix"])?;
        let folder = checkout.join(&within);
        ensure!(folder.is_dir(), "{} has no folder {}", name.display(), within.display());
        Ok(Self { name: name.into(), folder })
    }
}

/// The result is a clone, for builds that ask git for their version. It has the submodules that `repository` has.
fn check_out(repository: &Path, commit: &OsStr, checkout: &Path) -> Result<()> {
    git(
        repository,
        &[&"clone", &"--quiet", &"--shared", &"--no-checkout", &repository, &checkout],
    )?;
    // A clone of a shallow repository shares nothing, and has only what its branches reach.
    if git(checkout, &[&"cat-file", &"-e", &commit]).is_err() {
        git(checkout, &[&"fetch", &"--quiet", &"--update-shallow", &repository, &commit])?;
    }
    git(checkout, &[&"checkout", &"--quiet", &"--detach", &commit])?;
    for entry in git(checkout, &[&"ls-tree", &"-rz", &commit])?.split(|&byte| byte == 0) {
        let Some(submodule) = entry.strip_prefix(b"160000 commit ") else { continue };
        let tab = memchr::memchr(b'\t', submodule).context("git listed a tree in another way")?;
        let path = OsStr::from_bytes(&submodule[tab + 1..]);
        if repository.join(path).join(".git").exists() {
            let commit = OsStr::from_bytes(&submodule[..tab]);
            check_out(&repository.join(path), commit, &checkout.join(path))
                .with_context(|| format!("the submodule {}", path.display()))?;
        }
    }
    Ok(())
}
