//! One build of a project, and how to run it in any placement.

use super::files::{Fingerprint, Kind, Stamp};
use super::links::{Link, LinkWatcher};
use super::loads::Loads;
use super::mirror::Mirror;
use super::placer::{Placer, Product, Products};
use super::project::Recipe;
use super::trace::{Mode, trace};
use super::{Mobility, Project};
use crate::job::{Placed, Placement};
use crate::process::{DIR, Launch, RunCommand};
use crate::{Kernel, Scratch};
use anyhow::{Context, Result, bail, ensure};
use codealign::{Detail, Totals};
use codealign_audit::{Audit, Producer, Subject};
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::time::Duration;

/// A file of the project that is no larger is copied to a mirror. It may be a script that looks beside itself.
const LARGEST_SCRIPT: u64 = 1 << 20;

/// What all the builds of one command share.
#[derive(Clone, Copy)]
pub(crate) struct Site<'a> {
    pub kernel: &'a Kernel,
    pub project: &'a Project,
    pub run: &'a RunCommand,
    pub scratch: &'a Scratch,
    /// The longest that a run may take.
    pub limit: Option<Duration>,
}

pub(crate) struct Build {
    recipe: Recipe,
    /// Our own folder for it.
    store: PathBuf,
    /// Where the loader must look for the build's own libraries.
    library_folders: BTreeSet<PathBuf>,
    /// Of a run in the side's own folder.
    loads: Loads,
    products: Products,
    /// The products that a run reads in the side's own folder, where another build may replace them.
    unmirrored: Vec<PathBuf>,
    /// `None` if the program runs only in its own folder.
    mirror: Option<Mirror>,
    placer: Option<Placer>,
    /// Whether the program finds its own file by `argv[0]`, as Google Benchmark does to start again without ASLR. It
    /// must then be told its real path. Any other is told the word in `--run`, so that all sides print the same.
    finds_itself_by_name: bool,
    pub sizes: Totals,
    pub producer: Producer,
    pub mobility: Mobility,
}

impl Build {
    /// Builds one side with `flags`. [`verify`](Self::verify) must follow, once every side is built.
    pub fn new(site: Site, side: usize, flags: &str) -> Result<Self> {
        let recipe = Recipe::new(site.project, side, flags)?;
        let store = tempfile::tempdir_in(site.scratch.folder())?.keep();
        let inputs = store.join("inputs");
        std::fs::create_dir(&inputs)?;
        let began = Stamp::now(&store)?;
        let mut watcher = LinkWatcher::new(&recipe.folder, site.scratch.made, inputs.clone());
        recipe.build(0, |shell| trace(shell, Mode::Build, &mut watcher))?;
        let links = watcher.links;
        let is_made =
            |file: &Path| file.metadata().is_ok_and(|it| Stamp::of_last_change(&it) >= began);
        if !recipe.is_seeded() {
            ensure_is_linked(site.run, &recipe, links.is_empty(), is_made)?;
        }

        let (loads, library_folders) = find_loads(site, &recipe, &links)?;
        let mut mobility = Mobility { is_seeded: recipe.is_seeded(), ..Mobility::default() };
        let mut products = Products::new();
        let mut mirrored = Vec::new();
        let mut own_modules = Vec::new();
        for (file, load) in &loads.files {
            let is_module = load.kind == Kind::Module;
            let is_inside = file.starts_with(&recipe.folder);
            let is_product = (is_inside || is_module) && is_made(file);
            if is_product {
                products.insert(
                    file.clone(),
                    Product { fingerprint: Fingerprint::of(file)?, is_module },
                );
            } else if is_inside && is_module {
                mobility.unmoved.push(recipe.name_of(file));
            }
            if is_product || (is_inside && (is_module || file.metadata()?.len() <= LARGEST_SCRIPT))
            {
                mirrored.push((file, load));
            }
            if is_product && is_module {
                own_modules.push(file);
            }
        }
        let mirror = Mirror::new(&recipe.folder, &mirrored, &store)?;
        let (sizes, producer) = describe(&own_modules)?;
        mobility.is_go = producer == Producer::Go;

        let placer = if own_modules.is_empty() {
            Err(anyhow::anyhow!(
                "--run loads no program or library that the build made. {DIR} stands for the side's folder"
            ))
        } else if recipe.is_seeded() {
            Placer::by_toolchain(&recipe, &products, &store, site.scratch)
        } else {
            Placer::by_links(&recipe, &products, &links, &store, &mut mobility)
        };
        let placer =
            placer.inspect_err(|cause| mobility.obstacle = Some(format!("{cause:#}"))).ok();
        let needed: HashSet<_> = placer.iter().flat_map(Placer::kept_inputs).collect();
        for entry in inputs.read_dir()? {
            let copy = entry?.path();
            if !needed.contains(&*copy) {
                std::fs::remove_file(copy)?;
            }
        }
        Ok(Self {
            recipe,
            store,
            library_folders,
            loads,
            products,
            unmirrored: Vec::new(),
            mirror: Some(mirror),
            placer,
            finds_itself_by_name: false,
            sizes,
            producer,
            mobility,
        })
    }

    /// The programs and libraries that it made, and that a run loads.
    pub fn modules(&self) -> impl Iterator<Item = &PathBuf> {
        self.products.iter().filter(|(_, product)| product.is_module).map(|(file, _)| file)
    }

    /// Runs it in a mirror, and falls back on its own folder unless the run loads our copies there, and nothing
    /// new. `built` has the modules of every side.
    pub fn verify(&mut self, site: Site, built: &HashSet<PathBuf>) -> Result<()> {
        let place = self.store.join("trial");
        let mut trial = self.trace_a_run(site, &place)?;
        // The word in `--run` leads from the current folder to another build, or to nothing.
        let namesake = Path::new(site.run.program()).canonicalize();
        let has_found_namesake = namesake.is_ok_and(|it| trial.files.contains_key(&it));
        let is_misled = has_found_namesake || trial.status != self.loads.status;
        if is_misled && own_program(site.run, &self.recipe).is_some() {
            self.finds_itself_by_name = true;
            trial = self.trace_a_run(site, &place)?;
        }
        let mirror = self.mirror.as_ref().expect("it is verified once");
        let name = |file: &Path| self.recipe.name_of(file);
        let is_anothers =
            |file: &&PathBuf| built.contains(*file) && !self.products.contains_key(*file);
        if let Some(module) = trial.modules().find(is_anothers) {
            bail!(
                "the run of {} loads {}, which is the other side's. Name the side's own files by {DIR}",
                self.recipe.name.display(),
                module.display()
            );
        }
        let is_ours = |module: &PathBuf| {
            mirror.image_of(module, &place).is_some_and(|image| trial.files.contains_key(&image))
        };
        let missed = self.modules().find(|&it| !is_ours(it) || trial.files.contains_key(it));
        let original = |file: &PathBuf| mirror.original_of(file, &place).unwrap_or(file.clone());
        let stranger = trial.modules().map(original).find(|it| !self.loads.files.contains_key(it));
        let obstacle = if let Some(module) = missed {
            format!(
                "a run does not load our copy of {}, since it finds the file by a fixed path. Name it by {DIR}, \
                 or if that path is an RPATH, link with --enable-new-dtags",
                name(module)
            )
        } else if let Some(module) = stranger {
            format!("a copy of it loads {}, which it does not in its own folder", name(&module))
        } else if trial.status != self.loads.status {
            format!(
                "a copy of it ends in another way than it does in its own folder ({})",
                trial.status
            )
        } else {
            let products = self.products.keys().filter(|&it| trial.files.contains_key(it));
            self.unmirrored = products.cloned().collect();
            return Ok(());
        };
        self.unmirrored = self.products.keys().cloned().collect();
        self.mobility.obstacle.get_or_insert(obstacle);
        self.mirror = None;
        if self.recipe.is_seeded() {
            self.restore(site.scratch)?;
        }
        self.placer = None;
        Ok(())
    }

    /// What the program as built loads when it runs at `place`.
    fn trace_a_run(&mut self, site: Site, place: &Path) -> Result<Loads> {
        let launch = self.place(site, Placement::AS_BUILT, place)?.launch;
        let loads = Loads::of(&launch, site.kernel, site.limit)?;
        std::fs::remove_dir_all(place)?;
        Ok(loads)
    }

    /// Fails if a later build has replaced a file that a run of this one reads.
    pub fn ensure_is_intact(&self) -> Result<()> {
        for file in &self.unmirrored {
            ensure!(
                Fingerprint::of(file).is_ok_and(|it| it == self.products[file].fingerprint),
                "a run reads {} where it was built, and another build has replaced it. Name it by {DIR}",
                self.recipe.name_of(file)
            );
        }
        Ok(())
    }

    /// Builds it again, so that its folder holds it.
    pub fn restore(&self, scratch: &Scratch) -> Result<()> {
        self.recipe.build(0, |mut shell| Ok(scratch.adopt(&mut shell).status()?))
    }

    /// About how long one placement takes to make.
    pub fn link_time(&self) -> Duration {
        self.placer.as_ref().map_or(Duration::ZERO, |placer| placer.time)
    }

    /// Equal for builds that made the same of all that a run reads.
    pub fn checksum(&self) -> u64 {
        checksum_of(self.products.values().map(|product| product.fingerprint))
    }

    /// How much longer than its mirror's path that of the side's folder is.
    pub fn depth(&self) -> usize {
        let folder =
            self.mirror.as_ref().and_then(|it| it.image_of(&self.recipe.folder, "x".as_ref()));
        folder.map_or(0, |folder| folder.as_os_str().len() - 1)
    }

    /// Makes the new folder `place` hold the program in `placement`.
    pub fn place(&mut self, site: Site, placement: Placement, place: &Path) -> Result<Placed> {
        let as_built = BTreeMap::new();
        let placed = match (placement, &mut self.placer) {
            (Placement::Seeded { seed, turn }, Some(placer)) => {
                placer.place(&self.recipe, seed, turn, site.scratch)?
            }
            _ => &as_built,
        };
        let fingerprints = self.products.iter().map(|(file, product)| {
            placed.get(file).map_or(Ok(product.fingerprint), |placed| Fingerprint::of(placed))
        });
        let layout = checksum_of(fingerprints.collect::<Result<Vec<_>>>()?);
        match &self.mirror {
            Some(mirror) => mirror.create(place, placed)?,
            None => std::os::unix::fs::symlink(&self.recipe.folder, place)?,
        }
        let image_of = |file: &Path| match &self.mirror {
            Some(mirror) => mirror.image_of(file, place),
            None => file.strip_prefix(&self.recipe.folder).ok().map(|within| place.join(within)),
        };
        let image_of = |file: &Path| image_of(file).unwrap_or(file.into());
        let mut launch = launch(site, &self.recipe, &self.library_folders, image_of)?;
        if self.finds_itself_by_name {
            launch.name_by_path();
        }
        Ok(Placed { launch, layout })
    }
}

fn checksum_of(fingerprints: impl IntoIterator<Item = Fingerprint>) -> u64 {
    let mut hasher = DefaultHasher::new();
    fingerprints.into_iter().for_each(|fingerprint| fingerprint.hash(&mut hasher));
    hasher.finish()
}

/// The first word of `--run`, if it is a file of this side.
fn own_program(run: &RunCommand, recipe: &Recipe) -> Option<PathBuf> {
    Some(recipe.folder.join(run.program())).filter(|program| program.is_file())
}

fn ensure_is_linked(
    run: &RunCommand,
    recipe: &Recipe,
    has_no_links: bool,
    is_made: impl Fn(&Path) -> bool,
) -> Result<()> {
    let word = run.program();
    let shown: PathBuf = recipe.name.join(word).components().collect();
    let Some(program) = own_program(run, recipe) else {
        let is_elsewhere = !word.contains('/') || word.contains(DIR) || Path::new(word).exists();
        ensure!(is_elsewhere, "the build did not make {}", shown.display());
        return Ok(());
    };
    let is_inside = program.canonicalize()?.starts_with(&recipe.folder);
    let is_stale = is_inside && Kind::of(&program) == Some(Kind::Module) && !is_made(&program);
    if is_stale && has_no_links {
        let advice = match describe(&[&program])?.1 {
            Producer::Go => super::mobility::ADVICE_FOR_GO,
            _ => {
                "The build must link it each time, as `make -B` or a clean build does. For cargo, touch a source file first"
            }
        };
        bail!("no link of {} was seen. {advice}", shown.display());
    }
    Ok(())
}

/// How to start the run, where `image_of` says where each of the side's files is.
fn launch(
    site: Site,
    recipe: &Recipe,
    library_folders: &BTreeSet<PathBuf>,
    image_of: impl Fn(&Path) -> PathBuf,
) -> Result<Launch> {
    let mut launch = site.run.launch(&site.kernel.sandbox, DIR, &image_of(&recipe.folder));
    if let Some(program) = own_program(site.run, recipe) {
        launch.program = image_of(&program).into();
    }
    launch.prefer_libraries_in(library_folders.iter().map(|folder| image_of(folder)))?;
    Ok(launch)
}

/// What a run in the side's own folder loads, and the folders of the libraries that the build linked it with. An
/// uninstalled program may find those by an absolute RUNPATH, or not at all.
fn find_loads(site: Site, recipe: &Recipe, links: &[Link]) -> Result<(Loads, BTreeSet<PathBuf>)> {
    let link_of = |module: &Path| {
        let fingerprint = Fingerprint::of(module).ok()?;
        links.iter().find(|link| link.result == fingerprint)
    };
    let stem = |file: &Path| Some(file.file_name()?.to_str()?.split(".so").next()?.to_owned());
    let mut folders = BTreeSet::new();
    // Terminates: each round but the last adds one of the folders that the links read from.
    loop {
        let mut launch = launch(site, recipe, &folders, Path::to_owned)?;
        launch.name_by_path();
        let loads = Loads::of(&launch, site.kernel, site.limit)?;
        let is_new = |file: &Path| {
            file.starts_with(&recipe.folder)
                || file.metadata().is_ok_and(|it| Stamp::of_last_change(&it) >= site.scratch.made)
        };
        let own: Vec<_> = loads.modules().filter(|file| is_new(file)).collect();
        let inputs = own.iter().filter_map(|module| link_of(module)).flat_map(|link| &link.inputs);
        let libraries = inputs.filter(|it| it.kind == Kind::Module && !it.is_the_systems);
        let mut has_missed = false;
        for library in libraries.filter(|library| link_of(&library.kept).is_some()) {
            let mut names = own.iter().flat_map(|&module| &loads.files[module].names);
            let loaded = names.find(|name| stem(name) == stem(&library.path));
            let folder =
                loaded.unwrap_or(&library.path).parent().context("a file is in a folder")?;
            if let Ok(folder) = folder.canonicalize() {
                has_missed |= folders.insert(folder) && loaded.is_none();
            }
        }
        if !has_missed {
            return Ok((loads, folders));
        }
    }
}

/// The sizes of `modules` together, and the compiler of the largest.
fn describe(modules: &[&PathBuf]) -> Result<(Totals, Producer)> {
    let Some(largest) = modules.iter().max_by_key(|it| it.metadata().map_or(0, |it| it.len()))
    else {
        return Ok((Totals::default(), Producer::Unknown));
    };
    let producer = Producer::of(&object::File::parse(&*std::fs::read(largest)?)?);
    let subjects = modules.iter().map(|path| Subject::map(path)).collect::<Result<Vec<_>>>()?;
    Ok((Audit::new(&subjects, Detail::Pads, None, |_, _| {})?.total().totals, producer))
}
