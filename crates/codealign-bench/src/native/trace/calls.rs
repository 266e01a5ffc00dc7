//! The system calls that name files, and what each does to them.

use super::kernel::{self, Call};
use std::path::PathBuf;

/// What a call does with a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::native) enum Usage {
    /// It asks whether the file is there, or how large it is.
    Inspect,
    /// It asks where a symbolic link leads.
    Resolve,
    /// It opens the file, only to read it.
    Read,
    /// It makes, changes or removes the file.
    Write,
}

pub(super) struct NamedPath {
    /// Which of the call's arguments it is.
    pub argument: usize,
    pub path: PathBuf,
    pub usage: Usage,
}

/// One path among a call's arguments.
#[derive(Clone, Copy)]
struct Operand {
    argument: usize,
    /// Whether the argument before it is the folder that it starts from.
    has_folder: bool,
    /// `None` if the argument after it has the flags of `open`, which tell.
    usage: Option<Usage>,
}

#[cfg(target_os = "linux")]
fn table() -> Vec<(i64, Operand)> {
    use Usage::{Inspect, Resolve, Write};
    let at = |argument, usage| Operand { argument, has_folder: true, usage };
    #[cfg_attr(not(target_arch = "x86_64"), expect(unused_mut))]
    let mut table = vec![
        (libc::SYS_openat, at(1, None)),
        (libc::SYS_newfstatat, at(1, Some(Inspect))),
        (libc::SYS_statx, at(1, Some(Inspect))),
        (libc::SYS_faccessat, at(1, Some(Inspect))),
        (libc::SYS_faccessat2, at(1, Some(Inspect))),
        (libc::SYS_readlinkat, at(1, Some(Resolve))),
        (libc::SYS_unlinkat, at(1, Some(Write))),
        (libc::SYS_mkdirat, at(1, Some(Write))),
        (libc::SYS_fchmodat, at(1, Some(Write))),
        (libc::SYS_utimensat, at(1, Some(Write))),
        (libc::SYS_symlinkat, at(2, Some(Write))),
        (libc::SYS_linkat, at(1, Some(Inspect))),
        (libc::SYS_linkat, at(3, Some(Write))),
    ];
    // The `libc` crate has no name for aarch64's `renameat` on every C library.
    let renameat = if cfg!(target_arch = "x86_64") { 264 } else { 38 };
    let renames = [renameat, libc::SYS_renameat2].into_iter();
    let renames = renames.flat_map(|number| [1, 3].map(|path| (number, at(path, Some(Write)))));
    #[cfg(target_arch = "x86_64")]
    {
        let plain = |argument, usage| Operand { argument, has_folder: false, usage };
        table.extend([
            (libc::SYS_open, plain(0, None)),
            (libc::SYS_stat, plain(0, Some(Inspect))),
            (libc::SYS_lstat, plain(0, Some(Inspect))),
            (libc::SYS_access, plain(0, Some(Inspect))),
            (libc::SYS_readlink, plain(0, Some(Resolve))),
            (libc::SYS_creat, plain(0, Some(Write))),
            (libc::SYS_unlink, plain(0, Some(Write))),
            (libc::SYS_mkdir, plain(0, Some(Write))),
            (libc::SYS_rmdir, plain(0, Some(Write))),
            (libc::SYS_chmod, plain(0, Some(Write))),
            (libc::SYS_truncate, plain(0, Some(Write))),
            (libc::SYS_symlink, plain(1, Some(Write))),
            (libc::SYS_link, plain(0, Some(Inspect))),
            (libc::SYS_link, plain(1, Some(Write))),
            (libc::SYS_rename, plain(0, Some(Write))),
            (libc::SYS_rename, plain(1, Some(Write))),
        ]);
    }
    table.into_iter().chain(renames).collect()
}

#[cfg(not(target_os = "linux"))]
fn table() -> Vec<(i64, Operand)> {
    Vec::new()
}

static TABLE: std::sync::LazyLock<Vec<(i64, Operand)>> = std::sync::LazyLock::new(table);

pub(super) fn numbers() -> impl Iterator<Item = i64> {
    TABLE.iter().map(|&(number, _)| number)
}

/// The files that `task` names in `call`. Devices and the kernel's own folders are left out.
pub(super) fn paths(task: i32, call: &Call) -> Vec<NamedPath> {
    let operands = TABLE.iter().filter(|&&(number, _)| number == call.number as i64);
    operands.filter_map(|&(_, operand)| read_operand(task, call, operand)).collect()
}

fn read_operand(task: i32, call: &Call, operand: Operand) -> Option<NamedPath> {
    let Operand { argument, has_folder, usage } = operand;
    let mut path = kernel::read_path(task, call.arguments[argument])?;
    if path.is_relative() {
        let descriptor =
            if has_folder { call.arguments[argument - 1] as i32 } else { libc::AT_FDCWD };
        let folder = match descriptor {
            libc::AT_FDCWD => format!("/proc/{task}/cwd"),
            _ => format!("/proc/{task}/fd/{descriptor}"),
        };
        path = std::fs::read_link(folder).ok()?.join(path);
    }
    if ["/dev", "/proc", "/sys"].iter().any(|folder| path.starts_with(folder))
        && !path.starts_with("/dev/shm")
    {
        return None;
    }
    let usage = usage.unwrap_or_else(|| {
        let flags = call.arguments[argument + 1] as i32;
        if flags & libc::O_DIRECTORY != 0 {
            Usage::Inspect
        } else if flags & (libc::O_ACCMODE | libc::O_CREAT | libc::O_TRUNC) == libc::O_RDONLY {
            Usage::Read
        } else {
            Usage::Write
        }
    });
    Some(NamedPath { argument, path, usage })
}
