//! Makes a profile from the samples of a run.
//!
//! A profile describes Cranelift's own code. Where the file that ran is our output, its samples are first carried over
//! to a stock compilation, by the positions in the Wasm that both have.

mod carry;

use crate::function::{Job, Worker};
use crate::tables::NO_POSITION;
use crate::{Cwasm, Error, Options, Policy, Profile};
use codealign_core::arch::{Decoder, Flow, Inst, Role};
use codealign_core::profile::FunctionKey;
use codealign_core::{Cfg, OptLevel, SampledInstruction};
use rayon::prelude::*;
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
struct Located<'a> {
    offsets: std::ops::Range<u32>,
    /// The instruction that falls into it.
    previous: Option<&'a [u8]>,
    flow: Flow,
    /// Where it branches or jumps to.
    target: Option<u32>,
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
            let instructions = self.located_instructions(function);
            offsets.into_iter().all(|offset| {
                let holder = instructions.partition_point(|it| it.offsets.end <= offset);
                instructions.get(holder).is_none_or(|it| it.offsets.start >= offset)
            })
        })
    }

    /// The instructions that can be found from the address map alone, which holds under any layout. Each entry starts
    /// at one. Data or fill may follow a jump, so the rest of that entry is left out.
    fn located_instructions(&self, function: usize) -> Vec<Located<'_>> {
        let code = self.code_of(function);
        let mut decoder = Decoder::new(self.arch(), code);
        let entries = match &self.metadata[function].positions[..] {
            [] => &[(0, NO_POSITION)],
            entries => entries,
        };
        let ends = entries.iter().skip(1).map(|&(start, _)| start).chain([code.len() as u32]);
        let mut located = Vec::new();
        let mut previous = None;
        for (&(mut offset, position), end) in entries.iter().zip(ends) {
            while offset < end
                && let Some(instruction) = decoder.decode(offset)
            {
                if instruction.role != Role::Nop {
                    let offsets = offset..offset + instruction.len;
                    let target = match (instruction.flow, instruction.operand) {
                        (Flow::Branch | Flow::Jump, Some(operand)) => {
                            u32::try_from(i64::from(offset) + operand.distance).ok()
                        }
                        _ => None,
                    };
                    located.push(Located {
                        offsets,
                        previous,
                        flow: instruction.flow,
                        target,
                        position,
                    });
                }
                previous = falling_through(code, offset, instruction);
                offset += instruction.len;
                if !instruction.flow.falls_through() {
                    break;
                }
            }
        }
        located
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
                None => own_instructions(cfg, self.code_of(ran), samples_at),
                Some(_) => {
                    let positions = &stock.metadata[index].positions;
                    carry::to_stock(&self.located_instructions(ran), cfg, positions, samples_at)
                }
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
}

/// The bytes of `instruction`, which is at `offset`, if the next can run after it.
fn falling_through(code: &[u8], offset: u32, instruction: Inst) -> Option<&[u8]> {
    let bytes = &code[offset as usize..][..instruction.len as usize];
    instruction.flow.falls_through().then_some(bytes)
}

/// The instructions of `cfg`, which was lifted from `code`.
fn own_instructions<'a>(
    cfg: &Cfg,
    code: &'a [u8],
    samples_at: impl Fn(u32) -> f64,
) -> Vec<SampledInstruction<'a>> {
    let mut decoder = Decoder::new(cfg.source.arch, code);
    let mut instructions = Vec::new();
    let mut previous = None;
    for block in cfg.blocks().iter().filter(|block| block.data.is_none()) {
        let mut offset = block.start.0;
        while offset < block.end.0
            && let Some(instruction) = decoder.decode(offset)
        {
            instructions.push(SampledInstruction { offset, samples: samples_at(offset), previous });
            previous = falling_through(code, offset, instruction);
            offset += instruction.len;
        }
    }
    instructions
}
