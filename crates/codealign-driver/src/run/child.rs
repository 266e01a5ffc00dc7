//! Child processes, which must not outlive this one.

use std::os::unix::process::CommandExt;
use std::process::Command;

/// Makes `command`'s process end when the thread that starts it does, however that ends.
pub fn tied_to_parent(command: &mut Command) -> &mut Command {
    let parent = std::process::id();
    // SAFETY: the closure makes only system calls, which are safe between `fork` and `exec`.
    unsafe {
        command.pre_exec(move || {
            die_with(parent);
            Ok(())
        })
    }
}

/// The same, from within a child of process `parent`.
pub(super) fn die_with(parent: u32) {
    // SAFETY: these calls take plain values, and touch no memory.
    unsafe {
        #[cfg(target_os = "linux")]
        libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
        // The parent may have gone before that took effect.
        if libc::getppid() as u32 != parent {
            libc::_exit(1);
        }
    }
}
