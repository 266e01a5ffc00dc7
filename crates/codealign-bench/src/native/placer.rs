//! Makes the modules of a build in each placement: by linking them again, or by building with `{seed}`.

use super::files::Fingerprint;
use super::links::Link;
use super::mobility::{ADVICE_FOR_GO, Mobility};
use super::project::Recipe;
use super::relink::Relinker;
use crate::Scratch;
use anyhow::{Context, Result, bail, ensure};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// The files that the build made and a run reads, by their real paths.
pub(super) type Products = BTreeMap<PathBuf, Product>;

pub(super) struct Product {
    pub fingerprint: Fingerprint,
    pub is_module: bool,
}

enum Means {
    /// One for each module.
    Links(Vec<(PathBuf, Relinker)>),
    Toolchain {
        products: Vec<PathBuf>,
    },
}

pub(super) struct Placer {
    means: Means,
    folder: PathBuf,
    /// The seed and the turn of the placement that `placed` has.
    current: Option<(u64, u8)>,
    /// What stands in for each product that moves.
    placed: BTreeMap<PathBuf, PathBuf>,
    /// About how long one placement takes to make.
    pub time: Duration,
}

impl Placer {
    /// Counts what moves in `mobility`. Fails with the reason if that is not the build's program, or is too little.
    pub fn by_links(
        recipe: &Recipe,
        products: &Products,
        links: &[Link],
        folder: &Path,
        mobility: &mut Mobility,
    ) -> Result<Self> {
        let mut relinkers = Vec::new();
        for (module, product) in products.iter().filter(|(_, it)| it.is_module) {
            let name = recipe.name_of(module);
            // A later process with the same result has only copied it.
            let link = links.iter().find(|link| link.result == product.fingerprint);
            // Go's own linker reads no ELF object, and its stacks have no room for a path of ours.
            let is_gos_own = |link: &Link| link.linker.program.ends_with("link");
            if mobility.is_go && link.is_none_or(is_gos_own) {
                bail!("{name} is not made of sections. {ADVICE_FOR_GO}");
            }
            let link = link.with_context(|| {
                format!("{name} is not what any link made: it was changed afterwards, or linked out of sight")
            })?;
            let relinker =
                Relinker::new(link.clone(), module, folder.join(relinkers.len().to_string()));
            let relinker = relinker.context(name)?;
            mobility.add(&relinker.mobility);
            relinkers.push((module.clone(), relinker));
        }
        ensure!(
            2 * mobility.movable_bytes >= mobility.text_bytes,
            "most of it is not in sections called .text, in objects that the linker reads"
        );
        let time = relinkers.iter().map(|(_, relinker)| relinker.link_time).sum();
        Ok(Self::new(Means::Links(relinkers), folder, time))
    }

    /// Fails with the reason if the seed moves nothing.
    pub fn by_toolchain(
        recipe: &Recipe,
        products: &Products,
        folder: &Path,
        scratch: &Scratch,
    ) -> Result<Self> {
        let means = Means::Toolchain { products: products.keys().cloned().collect() };
        let mut placer = Self::new(means, folder, Duration::ZERO);
        let began = Instant::now();
        let placed = placer.place(recipe, 1, 0, scratch)?;
        let has_moved = |(module, product): (&PathBuf, &Product)| {
            product.is_module
                && Fingerprint::of(&placed[module]).is_ok_and(|it| it != product.fingerprint)
        };
        ensure!(products.iter().any(has_moved), "another {{seed}} gave the same program");
        placer.time = began.elapsed();
        Ok(placer)
    }

    fn new(means: Means, folder: &Path, time: Duration) -> Self {
        Self { means, folder: folder.into(), current: None, placed: BTreeMap::new(), time }
    }

    /// The files that stand in for the products, until the next call.
    pub fn place(
        &mut self,
        recipe: &Recipe,
        seed: u64,
        turn: u8,
        scratch: &Scratch,
    ) -> Result<&BTreeMap<PathBuf, PathBuf>> {
        if self.current == Some((seed, turn)) {
            return Ok(&self.placed);
        }
        self.current = None;
        let file = |index: usize| self.folder.join(format!("placed-{index}"));
        match &mut self.means {
            Means::Links(relinkers) => {
                for (index, (module, relinker)) in relinkers.iter_mut().enumerate() {
                    relinker.place(seed, turn, &file(index))?;
                    self.placed.insert(module.clone(), file(index));
                }
            }
            Means::Toolchain { products } => {
                // Any toolchain takes a positive number of 31 bits.
                let number = 1 + seed.wrapping_add(turn.into()) % i32::MAX as u64;
                recipe
                    .build(number as u32, |mut shell| Ok(scratch.adopt(&mut shell).status()?))?;
                for (index, product) in products.iter().enumerate() {
                    let _ = std::fs::remove_file(file(index));
                    std::fs::copy(product, file(index))
                        .with_context(|| format!("the build did not make {}", product.display()))?;
                    self.placed.insert(product.clone(), file(index));
                }
            }
        }
        self.current = Some((seed, turn));
        Ok(&self.placed)
    }

    /// The copies of linkers' inputs that it still needs.
    pub fn kept_inputs(&self) -> Vec<&Path> {
        match &self.means {
            Means::Links(relinkers) => {
                relinkers.iter().flat_map(|(_, it)| it.kept_inputs()).collect()
            }
            Means::Toolchain { .. } => Vec::new(),
        }
    }
}
