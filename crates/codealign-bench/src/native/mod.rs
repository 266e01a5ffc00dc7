//! Native programs: a build is watched as it links, and its link is made again for each placement.

mod capture;
pub(crate) mod process;
mod relink;
mod room;
mod scratch;
mod watch;

use crate::job::Placement;
use anyhow::{Context, Result, bail, ensure};
use capture::{Argument, Keeper, Link, fingerprint};
use codealign::{Detail, Totals};
use codealign_audit::{Audit, Producer, Subject};
use relink::Relinker;
pub(crate) use scratch::Scratch;
use serde::Serialize;
use std::ffi::OsString;
use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

/// Dead bytes trap.
const FILL: u8 = if cfg!(target_arch = "x86_64") { 0xcc } else { 0 };
/// What stands for a policy's flags in a build command.
pub const FLAGS: &str = "{flags}";

/// A program that some build system makes.
#[derive(Clone, Debug)]
pub struct Project {
    /// The shell command that builds it.
    pub build: String,
    /// Its path within a folder.
    pub program: PathBuf,
    /// The folder of each side, or one for all.
    pub folders: Vec<PathBuf>,
}

/// How finely a program's code can be moved.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Mobility {
    /// The sections that move apart from each other, and the functions in them.
    pub sections: usize,
    /// See `sections`.
    pub functions: usize,
    /// The size of those sections.
    pub movable_bytes: u64,
    /// The size of all its code.
    pub text_bytes: u64,
}

impl Mobility {
    /// Whether placements say anything about the program.
    pub fn is_enough(&self) -> bool {
        self.sections > 0 && 2 * self.movable_bytes >= self.text_bytes
    }
}

impl std::fmt::Display for Mobility {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { sections, functions, .. } = *self;
        match () {
            () if !self.is_enough() => f.write_str("its code cannot be moved, since most of it is made during the link. Build without LTO"),
            () if functions > sections + sections / 4 => write!(f, "its {functions} functions were moved in {sections} sections. -ffunction-sections would move each by itself"),
            () => write!(f, "its {functions} functions were moved in {sections} sections"),
        }
    }
}

/// An executable or one of its own shared libraries.
struct Module {
    name: OsString,
    as_built: PathBuf,
    relinker: Option<Relinker>,
}

/// One build of a project.
pub(crate) struct Build {
    /// Each before those that need it, so the executable is last.
    modules: Vec<Module>,
    pub sizes: Totals,
    pub producer: Producer,
    pub mobility: Mobility,
    /// About how long one placement takes to make.
    pub link_time: Duration,
}

/// A link that succeeded, with its output's fingerprint.
type Made = (u32, Link);

impl Build {
    /// Builds `project` in `folder` with `flags`, and keeps in `own` what is needed to link it again.
    pub fn new(project: &Project, folder: &Path, flags: &str, own: &Path) -> Result<Self> {
        let links = run_build(&project.build.replace(FLAGS, flags), folder, own)?;
        let program = folder.join(&project.program);
        let bytes = std::fs::read(&program)
            .with_context(|| format!("the build did not make {}", program.display()))?;
        let built = fingerprint(&bytes);
        let last = links.iter().rposition(|&(made, _)| Some(made) == built);
        let Some(last) = last else {
            bail!(
                "no link of {} was seen. The build must link it each time, as `make -B` or a clean build does, and --run must start with the program itself",
                program.display()
            )
        };
        let (libraries, trial) = (own_libraries(&links[..=last]), own.join("trial"));
        let names: Vec<_> =
            libraries.iter().map(|(made, link)| (*made, library_name(link))).collect();
        let name = project.program.file_name().unwrap_or_default().to_owned();
        let outputs = libraries
            .iter()
            .zip(&names)
            .map(|((made, link), (_, name))| (link, name.clone(), own.join(format!("{made}.so"))));
        let copy = own.join("program");
        std::fs::copy(&program, &copy)?;
        std::fs::create_dir(&trial)?;

        let (mut modules, mut mobility, mut link_time) =
            (Vec::new(), Mobility::default(), Duration::ZERO);
        for (index, (link, name, as_built)) in
            outputs.chain([(&links[last].1, name, copy)]).enumerate()
        {
            let mut relinker =
                Relinker::new(link.clone(), names[..index].to_vec(), &own.join(index.to_string()))?;
            let (began, output) = (Instant::now(), trial.join(&name));
            let found = match &mut relinker {
                Some(relinker) => relinker.calibrate(&output)?,
                None => {
                    std::fs::copy(&as_built, output)?;
                    Mobility { text_bytes: survey(&[&as_built])?.text_bytes, ..Mobility::default() }
                }
            };
            link_time += began.elapsed();
            mobility = Mobility {
                sections: mobility.sections + found.sections,
                functions: mobility.functions + found.functions,
                movable_bytes: mobility.movable_bytes + found.movable_bytes,
                text_bytes: mobility.text_bytes + found.text_bytes,
            };
            modules.push(Module { name, as_built, relinker });
        }
        for spent in [trial, own.join("kept")] {
            remove_all_but(&spent, &links[..=last])?;
        }
        let sizes = survey(&Vec::from_iter(modules.iter().map(|it| it.as_built.as_path())))?;
        Ok(Self {
            modules,
            sizes,
            producer: Producer::of(&object::File::parse(&*bytes)?),
            mobility,
            link_time,
        })
    }

    /// Puts the program in `folder`, in `placement`. Returns its path.
    pub fn place(&mut self, placement: Placement, folder: &Path) -> Result<PathBuf> {
        std::fs::create_dir_all(folder)?;
        for Module { name, as_built, relinker } in &mut self.modules {
            match (placement, relinker) {
                (Placement::Seeded { seed, turn }, Some(relinker)) => {
                    relinker.place(seed, turn, &folder.join(name))?
                }
                _ => _ = std::fs::copy(as_built, folder.join(name))?,
            }
        }
        Ok(folder.join(&self.modules.last().expect("there is an executable").name))
    }
}

/// Copies a placed program and its libraries to `folder`, and returns its new path.
pub(crate) fn copy_placed(program: &Path, folder: &Path) -> Result<PathBuf> {
    std::fs::create_dir_all(folder)?;
    for entry in program.with_file_name("").read_dir()? {
        let entry = entry?;
        std::fs::copy(entry.path(), folder.join(entry.file_name()))?;
    }
    Ok(folder.join(program.file_name().unwrap_or_default()))
}

/// Equal for two folders that hold the same program in the same placement.
pub(crate) fn layout_of(folder: &Path) -> Result<u64> {
    let fingerprints = folder
        .read_dir()?
        .map(|entry| Ok(fingerprint(&std::fs::read(entry?.path())?).map_or(0, u64::from)));
    fingerprints.sum()
}

fn run_build(command: &str, folder: &Path, own: &Path) -> Result<Vec<Made>> {
    ensure!(folder.is_dir(), "{}: with --build, each side is a folder", folder.display());
    std::fs::create_dir_all(own.join("kept"))?;
    let (mut keeper, mut links, mut errors) =
        (Keeper::new(own.join("kept")), Vec::new(), tempfile::tempfile_in(own)?);
    let mut shell = Command::new("/bin/sh");
    // Ninja puts its compilers' errors on standard output.
    shell
        .args(["-c", command])
        .current_dir(folder)
        .stdin(Stdio::null())
        .stdout(errors.try_clone()?)
        .stderr(errors.try_clone()?);
    let finish = |link: Link| {
        if let Some(made) = std::fs::read(&link.output).ok().and_then(|bytes| fingerprint(&bytes)) {
            // A copy that fails is reported if it turns out to be needed.
            if link.arguments.iter().any(
                |it| matches!(it, Argument::Word(word) if word == "-shared" || word == "--shared"),
            ) {
                let _ = std::fs::copy(&link.output, own.join(format!("{made}.so")));
            }
            links.push((made, link));
        }
    };
    let status = watch::watch(shell, |linker| keeper.capture(linker), finish)?;
    let mut said = Vec::new();
    errors.rewind().and_then(|()| errors.read_to_end(&mut said))?;
    ensure!(
        status.success(),
        "in {}, `{command}` failed ({status}){}",
        folder.display(),
        crate::worker::last_words(&said)
    );
    Ok(links)
}

/// The links of the shared libraries that the last of `links` needs, directly or not, in order.
fn own_libraries(links: &[Made]) -> Vec<Made> {
    let (mut needed, mut libraries) = (Vec::new(), Vec::<Made>::new());
    for (index, (made, link)) in links.iter().enumerate().rev() {
        let is_program = index + 1 == links.len();
        if is_program || (needed.contains(made) && libraries.iter().all(|it| it.0 != *made)) {
            needed.extend(link.arguments.iter().filter_map(|it| {
                if let Argument::Shared(made, _) = it { Some(*made) } else { None }
            }));
            libraries.extend((!is_program).then(|| (*made, link.clone())));
        }
    }
    libraries.reverse();
    libraries
}

/// The name that the loader looks for.
fn library_name(link: &Link) -> OsString {
    let name = link.soname.as_ref().map_or(link.output.as_path(), Path::new);
    name.file_name().unwrap_or_default().to_owned()
}

/// Removes what is in `folder`, except the scripts that `links` name.
fn remove_all_but(folder: &Path, links: &[Made]) -> Result<()> {
    let words = links.iter().flat_map(|(_, link)| &link.arguments);
    let named: Vec<_> = words
        .filter_map(|it| if let Argument::Word(word) = it { word.to_str() } else { None })
        .filter(|it| it.contains("/kept/"))
        .collect();
    for entry in folder.read_dir()? {
        let path = entry?.path();
        if !path.is_dir() {
            std::fs::remove_file(path)?;
        } else if !named.iter().any(|word| word.contains(&format!("{}/", path.display()))) {
            std::fs::remove_dir_all(path)?;
        }
    }
    Ok(())
}

fn survey(files: &[&Path]) -> Result<Totals> {
    let subjects = files.iter().map(|path| Subject::map(path)).collect::<Result<Vec<_>>>()?;
    Ok(Audit::new(&subjects, Detail::Pads, None, |_, _| {})?.total().totals)
}
