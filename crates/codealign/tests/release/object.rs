//! `AlignedModule` over an `ObjectModule`, linked by the system's C compiler.

use crate::jit::{FUNCTIONS, INPUTS, stock_results};
use crate::{isa_for, policy, programs};
use codealign::crates::cranelift_module::default_libcall_names;
use codealign::crates::cranelift_object::ObjectBuilder;
use codealign::{AlignedModule, Profile};
use std::path::Path;
use std::process::Command;
use target_lexicon::Triple;

fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn link_and_run(folder: &Path, flags: &str) -> Result<Vec<i64>, codealign::Error> {
    let isa = isa_for(Triple::host(), &[("is_pic", "true")]);
    let builder = ObjectBuilder::new(isa, "f", default_libcall_names()).unwrap();
    let mut module = AlignedModule::packed(builder, policy(flags))?;
    programs::define(&mut module, FUNCTIONS, |_| {});
    std::fs::write(folder.join("f.o"), module.finish().emit().unwrap()).unwrap();
    let mut main = String::from("#include <stdio.h>\nint main(void) {");
    for function in 0..FUNCTIONS {
        for input in INPUTS {
            main += &format!(r#"long f{function}(long); printf("%ld\n", f{function}({input}));"#);
        }
    }
    std::fs::write(folder.join("main.c"), main + "}").unwrap();
    output_of(Command::new("cc").args(["main.c", "f.o"]).current_dir(folder));
    let printed = output_of(Command::new(folder.join("a.out")).current_dir(folder));
    Ok(printed.lines().map(|line| line.parse().unwrap()).collect())
}

#[test]
fn an_object_gives_stocks_results_and_has_its_frames() {
    let folder = tempfile::tempdir().unwrap();
    let results = link_and_run(folder.path(), "--preset=speed -malign-functions=6 --strict");
    assert_eq!(results.unwrap(), stock_results());
    let frames = output_of(Command::new("readelf").args(["-wf", "f.o"]).current_dir(&folder));
    assert_eq!(frames.matches(" FDE ").count() as u64, FUNCTIONS);
}

#[test]
fn an_object_saves_its_counts() {
    let folder = tempfile::tempdir().unwrap();
    let results = link_and_run(folder.path(), "-fprofile-generate=p");
    if codealign::crates::cranelift_codegen::VERSION.starts_with("0.138.") {
        return assert!(results.unwrap_err().to_string().contains("0.138"));
    }
    assert_eq!(results.unwrap(), stock_results());
    let profile = Profile::load(&folder.path().join("p")).unwrap();
    let last = profile.functions().find(|(key, _)| key.name.as_deref() == Some("f1"));
    assert_eq!(last.unwrap().1[0], INPUTS.len() as u64);
}
