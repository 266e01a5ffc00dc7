//! Makes a profile from the samples of a run.
//!
//! A profile describes Cranelift's own code. Where the file that ran is our output, its samples are first carried over
//! to a stock compilation, by the positions in the Wasm that both have.

use crate::function::{Job, Worker};
use crate::tables::NO_POSITION;
use crate::{Cwasm, Error, Options, Policy, Profile};
use codealign_core::arch::{Decoder, Flow, Role};
use codealign_core::front_end::Terminator;
use codealign_core::profile::FunctionKey;
use codealign_core::{Cfg, OptLevel, SampledInstruction};
use rayon::prelude::*;
use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};

/// Where a run's samples fell in a file's text.
#[derive(Clone, Debug, Default)]
pub struct Samples {
    /// How many fell at each offset. If they stand for different periods, they are weighed so that the mean is 1.
    pub by_offset: BTreeMap<u32, f64>,
    /// A guess at the instructions that ran for each, which only scales the counts.
    pub instructions_per_sample: f64,
}

/// An instruction, and where in the Wasm it came from.
struct Placed {
    offsets: std::ops::Range<u32>,
    flow: Flow,
    position: u32,
}

impl Cwasm<'_> {
    /// Whether samples at these offsets in the text can be of this file: none that can be judged lies part of the way
    /// through an instruction.
    pub fn has_instructions_at(&self, offsets: impl Iterator<Item = u32>) -> bool {
        let mut by_function = BTreeMap::<usize, Vec<u32>>::new();
        for offset in offsets {
            let function = self.functions().partition_point(|it| it.range.end <= offset);
            match self.functions().get(function) {
                Some(found) if found.range.contains(&offset) => {
                    by_function.entry(function).or_default().push(offset - found.range.start)
                }
                _ => return false,
            }
        }
        by_function.into_iter().all(|(function, offsets)| {
            let instructions = self.placed_instructions(function);
            offsets.into_iter().all(|offset| {
                let holder = instructions.partition_point(|it| it.offsets.end <= offset);
                instructions.get(holder).is_none_or(|it| it.offsets.start >= offset)
            })
        })
    }

    /// The instructions that can be found from the address map alone, which holds under any layout. Each entry starts
    /// at one. Data or fill may follow a jump, so the rest of that entry is left out.
    fn placed_instructions(&self, function: usize) -> Vec<Placed> {
        let code = self.code_of(function);
        let mut decoder = Decoder::new(self.arch(), code);
        let entries = match &self.metadata[function].positions[..] {
            [] => &[(0, NO_POSITION)],
            entries => entries,
        };
        let ends = entries.iter().skip(1).map(|&(start, _)| start).chain([code.len() as u32]);
        let mut placed = Vec::new();
        for (&(mut offset, position), end) in entries.iter().zip(ends) {
            while offset < end
                && let Some(instruction) = decoder.decode(offset)
            {
                if instruction.role != Role::Nop {
                    let offsets = offset..offset + instruction.len;
                    placed.push(Placed { offsets, flow: instruction.flow, position });
                }
                offset += instruction.len;
                if !instruction.flow.falls_through() {
                    break;
                }
            }
        }
        placed
    }

    /// The profile that best explains `samples` of this file. It has only the functions with samples.
    ///
    /// If this file is codealign's output, `stock` must be any Wasmtime's compilation of the same Wasm. Otherwise it is
    /// this file.
    pub fn profile_from_samples(&self, samples: &Samples, stock: &Cwasm) -> Result<Profile, Error> {
        if let Some(provenance) = &stock.provenance {
            return Err(Error::AlreadyLaidOut(provenance.clone().into()));
        }
        if !self.tables.has_address_map || !stock.tables.has_address_map {
            return Err(Error::NoAddressMap);
        }
        let definitions = stock.functions().iter().enumerate();
        let in_stock: HashMap<_, _> =
            definitions.filter_map(|(index, it)| Some((it.definition?, index))).collect();
        let rules = Policy::default().counting().resolve(stock.arch(), OptLevel::Speed)?;
        let options = Options::default();
        let job = Job::new(stock, &rules, &rules, &options);
        let infer = |worker: &mut Worker, (ran, function): (usize, &crate::Function)| {
            samples.by_offset.range(function.range.clone()).next()?;
            let samples_at = |offset: u32| {
                samples.by_offset.get(&(function.range.start + offset)).copied().unwrap_or(0.0)
            };
            let index = *in_stock.get(&function.definition?)?;
            let observe = |cfg: &Cfg| match self.provenance {
                None => own_instructions(cfg, samples_at),
                Some(_) => self.carried_instructions(
                    ran,
                    cfg,
                    &stock.metadata[index].positions,
                    samples_at,
                ),
            };
            worker.infer_counts(job, index, observe, samples.instructions_per_sample)
        };
        let functions = self.functions().par_iter().enumerate();
        let records: Vec<_> = functions.map_init(Worker::default, infer).flatten().collect();

        // Any recording of this code is of one build, whichever functions it has.
        let build = crc32fast::hash(stock.text).into();
        let mut profile = Profile::default();
        for (key, counts) in records {
            profile
                .add(&FunctionKey { build, ..key }, counts)
                .map_err(|_| Error::TooLarge("the profile would be over the limit of 4 GiB"))?;
        }
        Ok(profile)
    }

    /// The instructions of `function` that can be told to be in one block of `cfg`, which is the same function as
    /// stock, with `stock_positions`. One position may have code in several blocks, so neighbours are taken together
    /// for as long as some block has the positions of them all.
    fn carried_instructions(
        &self,
        function: usize,
        cfg: &Cfg,
        stock_positions: &[(u32, u32)],
        samples_at: impl Fn(u32) -> f64,
    ) -> Vec<SampledInstruction> {
        let holders = blocks_by_position(cfg, stock_positions);
        let mut carried = Vec::new();
        let mut carry = |group: &mut Vec<&Placed>, blocks: &[usize]| {
            let ends_in_branch = group.last().is_some_and(|it| it.flow == Flow::Branch);
            let has_branch = |block: usize| {
                matches!(cfg.blocks()[block].terminator, Terminator::Branches { .. })
            };
            let mut possible = blocks.iter().filter(|&&it| !ends_in_branch || has_branch(it));
            if let (Some(&block), None) = (possible.next(), possible.next()) {
                let offset = cfg.blocks()[block].start.0;
                let sampled = |it: &&Placed| SampledInstruction {
                    offset,
                    samples: samples_at(it.offsets.start),
                };
                carried.extend(group.iter().map(sampled));
            }
            group.clear();
        };
        let instructions = self.placed_instructions(function);
        let mut group: Vec<&Placed> = Vec::new();
        let mut blocks = Cow::Borrowed(&[][..]);
        for instruction in &instructions {
            let Some(own) = holders.get(&instruction.position) else { continue };
            match group.last() {
                None => blocks = own.into(),
                Some(last) if last.position == instruction.position => {}
                Some(_) => {
                    let common = intersection(&blocks, own);
                    if common.is_empty() {
                        carry(&mut group, &blocks);
                        blocks = own.into();
                    } else {
                        blocks = common.into();
                    }
                }
            }
            group.push(instruction);
            if !matches!(instruction.flow, Flow::Next | Flow::Call) {
                carry(&mut group, &blocks);
            }
        }
        carried
    }
}

/// For each position, the indices of the blocks that have code from it, in order.
fn blocks_by_position(cfg: &Cfg, positions: &[(u32, u32)]) -> HashMap<u32, Vec<usize>> {
    let mut holders = HashMap::<_, Vec<_>>::new();
    for (index, block) in cfg.blocks().iter().enumerate() {
        if block.data.is_some() || block.terminator == Terminator::Traps {
            continue;
        }
        let first =
            positions.partition_point(|&(start, _)| start <= block.start.0).saturating_sub(1);
        for (_, position) in positions[first..].iter().take_while(|(start, _)| *start < block.end.0)
        {
            let blocks = holders.entry(*position).or_default();
            if blocks.last() != Some(&index) {
                blocks.push(index);
            }
        }
    }
    holders
}

/// Both are sorted.
fn intersection(a: &[usize], b: &[usize]) -> Vec<usize> {
    let (fewer, more) = if a.len() < b.len() { (a, b) } else { (b, a) };
    fewer.iter().copied().filter(|it| more.binary_search(it).is_ok()).collect()
}

fn own_instructions(cfg: &Cfg, samples_at: impl Fn(u32) -> f64) -> Vec<SampledInstruction> {
    let mut decoder = Decoder::new(cfg.source.arch, &cfg.source.bytes);
    let mut instructions = Vec::new();
    for block in cfg.blocks().iter().filter(|block| block.data.is_none()) {
        let mut offset = block.start.0;
        while offset < block.end.0
            && let Some(instruction) = decoder.decode(offset)
        {
            instructions.push(SampledInstruction { offset, samples: samples_at(offset) });
            offset += instruction.len;
        }
    }
    instructions
}
