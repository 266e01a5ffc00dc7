//! Counting harms no program and loses no count, and saved counts add up.

use crate::profiles::{counts_of, load};
use crate::support::{Folder, Suite, is_host, program, succeed, tool};
use codealign::Arch::{self, Aarch64, X86_64};
use codealign::Profile;
use std::os::unix::process::ExitStatusExt;

pub fn add(suite: &mut Suite) {
    suite.on(
        &[X86_64, Aarch64],
        "counting::a_linked_program_is_exact",
        &["gcc"],
        a_linked_program_is_exact,
    );
    crate::tests!(
        suite,
        ["gcc"],
        a_failed_save_says_why_and_spoils_nothing,
        names_are_resolved_at_the_start
    );
    crate::tests!(
        suite,
        [],
        run_saves_on_each_signal,
        a_jits_child_saves_its_own,
        torn_batches_are_skipped,
        profiles_are_shown_and_merged
    );
}

/// Builds `linked`, which counts to `p`, and returns the words that start it.
fn link(folder: &Folder, arch: Arch) -> String {
    folder.run(&format!(
        "codealign compile loops.clif --target {arch} -fprofile-generate=p -o loops.o"
    ));
    folder.run(&format!("{} -w -static -pthread counting.c loops.o -o linked", tool(arch, "gcc")));
    if is_host(arch) { "./linked".into() } else { format!("qemu-{arch} ./linked") }
}

fn calls(folder: &Folder, profile: &str) -> u64 {
    load(folder, profile).summary().iter().map(|function| function.calls).sum()
}

fn a_linked_program_is_exact(arch: Arch) {
    let folder = Folder::new();
    let linked = link(&folder, arch);
    for (scene, expected) in [
        ("plain", 10),
        ("fork", 310),
        ("chdir", 10),
        ("destructor", 11),
        ("server", 11),
        ("small-stack", 10),
    ] {
        assert_eq!(folder.fail(&format!("flock . {linked} {scene}"), 0), "done\n", "{scene}");
        assert_eq!(calls(&folder, "p"), expected, "{scene}");
        std::fs::remove_file(folder.path("p")).unwrap();
    }
    succeed(&mut folder.shell(&format!("for i in 1 2 3 4 5 6 7 8; do {linked} fork & done; wait")));
    assert_eq!(counts_of(&load(&folder, "p"), "sum")[0], 8 * 310);
}

fn a_failed_save_says_why_and_spoils_nothing() {
    let folder = Folder::new();
    let linked = link(&folder, codealign_driver::Target::host().unwrap().arch);
    folder.run("mkfifo pipe");
    folder.write("later", b"\x89caprof\n\x03\0\0\0\0\0\0\0");
    for (file, cause) in [
        ("loops.c", "not a profile"),
        ("later", "not a profile"),
        ("pipe", "a pipe"),
        (".", "a folder"),
        ("loops.c/p", "no folder"),
    ] {
        let said = folder.fail(&format!("env CODEALIGN_PROFILE_FILE={file} {linked} plain"), 0);
        assert!(
            said.starts_with("done\ncodealign: cannot add counts to /") && said.contains(cause),
            "{said}"
        );
    }
    assert_eq!(
        (folder.read("loops.c"), folder.read("later").len()),
        (program("loops.c").into(), 16)
    );
    folder.run(&format!("{linked} plain"));
    let limit = folder.read("p").len() + 100;
    assert!(folder.fail(&format!("{linked} limit {limit}"), 0).contains("size limit"));
    folder.run(&format!("{linked} plain"));
    assert_eq!(calls(&folder, "p"), 20);
    assert!(folder.fail("codealign profile show p", 0).contains("skipped 1 of 3 saves"));
    folder.write("clash.clif", program("loops.clif").replace("%hash", "%secure_getenv"));
    assert!(
        folder
            .fail("codealign compile clash.clif -fprofile-generate -o c.o", 2)
            .contains("secure_getenv")
    );
}

fn names_are_resolved_at_the_start() {
    let folder = Folder::new();
    let linked = link(&folder, codealign_driver::Target::host().unwrap().arch);
    folder.run(&format!("env CODEALIGN_PROFILE_FILE=new/er/%p.profile {linked} fork"));
    assert_eq!(
        (folder.path("new/er").read_dir().unwrap().count(), calls(&folder, "new/er")),
        (4, 310)
    );
    let script = format!(
        "ln -s new/real p; {linked} chdir; chmod 600 p; CODEALIGN_PROFILE_FILE= {linked} plain; stat -c %a new/real; readlink p"
    );
    assert_eq!(succeed(&mut folder.shell(&script)), "done\ndone\n600\nnew/real\n");
    // Format 1 can be counted into.
    folder.run(&format!("env CODEALIGN_PROFILE_FILE=loops-1.profile {linked} plain"));
    assert_eq!(calls(&folder, "loops-1.profile"), 11);
}

fn run_saves_on_each_signal() {
    let folder = Folder::new();
    folder.write("m.wat", crate::profiles::counting_module(crate::profiles::PRINT_AND_SPIN));
    for signal in [libc::SIGHUP, libc::SIGUSR1, libc::SIGALRM, libc::SIGXCPU, libc::SIGRTMIN() + 1]
    {
        // A signal that was ignored stays so, and the next one ends the run. The tests may themselves run with that
        // one ignored, as under `nohup`. The limit on CPU time ends a run that no signal did.
        let script = format!(
            "ulimit -c 0; ulimit -t 60; exec env --default-signal={signal} --ignore-signal=USR2 \
             \"$CODEALIGN\" run m.wat -fprofile-generate={signal}"
        );
        let mut child = folder.shell(&script).stdout(std::process::Stdio::piped()).spawn().unwrap();
        std::io::Read::read_exact(child.stdout.as_mut().unwrap(), &mut [0]).unwrap();
        succeed(
            &mut folder
                .shell(&format!("kill -USR2 {0}; sleep 0.1; kill -{signal} {0}", child.id())),
        );
        assert_eq!(child.wait().unwrap().signal(), Some(signal));
        assert_eq!(calls(&folder, &signal.to_string()), 1);
    }
}

fn a_jits_child_saves_its_own() {
    let folder = Folder::new();
    let (program, inner) = crate::plugin::jit(&program("loops.clif"));
    let mut module =
        codealign::AlignedModule::new(inner, codealign::Policy::default().counting()).unwrap();
    program.define(&mut module).unwrap();
    module.finalize_definitions().unwrap();
    let address = module.get_finalized_function(cranelift_module::FuncId::from_u32(0));
    // SAFETY: `sum` has this signature. The child saves, and leaves without running the other tests.
    unsafe {
        let sum = std::mem::transmute::<*const u8, extern "C" fn(&[i64; 2], i64) -> i64>(address);
        sum(&[1, 2], 2);
        let child = libc::fork();
        (0..10).for_each(|_| _ = sum(&[1, 2], 2));
        let saved = module.counters().save(&folder.path("p"));
        if child == 0 {
            libc::_exit(0);
        }
        saved.unwrap();
        libc::waitpid(child, &mut 0, 0);
    }
    assert_eq!(calls(&folder, "p"), 21);
}

fn torn_batches_are_skipped() {
    let folder = Folder::new();
    let whole = folder.read("loops-2.profile");
    assert_eq!(counts_of(&load(&folder, "loops-2.profile"), "sum"), [1, 1, 8]);
    for len in 1..whole.len() {
        let read = Profile::from_bytes(&[&whole, &whole[..len], &whole].concat()).unwrap();
        assert_eq!((counts_of(&read, "sum"), read.warnings().len()), (vec![2, 2, 16], 1), "{len}");
        let mut changed = whole.repeat(2);
        changed[len] ^= 0x10;
        assert!(Profile::from_bytes(&changed).is_err(), "{len}");
    }
    folder.run("codealign compile loops.clif --target x86_64 -fprofile-use=loops-2.profile --min-profile-coverage=100 -o l.o");
}

fn profiles_are_shown_and_merged() {
    let folder = Folder::new();
    folder.run("codealign profile merge loops-1.profile loops-2.profile --weighted-input=0.5,loops-2.profile --weighted-input=2,loops-1.profile -o a");
    folder.run("codealign profile merge --weighted-input=1/2,loops-2.profile loops-2.profile loops-1.profile -o b");
    folder.run("codealign profile merge loops-1.profile b loops-1.profile -o b");
    assert_eq!(folder.read("a"), folder.read("b"));
    let shown: serde_json::Value =
        serde_json::from_str(&folder.run("codealign profile show a -n 1 --format json")).unwrap();
    assert_eq!(shown["functions"], serde_json::json!([{"name": "sum", "calls": 5, "count": 46}]));
    assert_eq!(
        folder.run("codealign profile show loops-1.profile -n 0"),
        folder.run("codealign profile show loops-2.profile")
    );
    for line in ["merge a -o loops.c", "merge --weighted-input=-1,a -o c", "show loops.c"] {
        folder.fail(&format!("codealign profile {line}"), 2);
    }
}
