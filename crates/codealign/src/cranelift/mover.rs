//! Moves a function's metadata after its code, and has the checker judge the result.

use super::cranelift_codegen::ValueLocRange;
use super::machine_code::MachineCode;
use codealign_core::front_end::{Anchor, Tagged};
use codealign_core::{Aligned, CheckError, Checker, Code, Side};
use std::ops::Range;

/// The metadata as it was, kept for the checker.
#[derive(Debug, Default)]
pub(super) struct Mover {
    anchors: Vec<u32>,
    source_ranges: Vec<Tagged>,
    /// In the host's order, each bound of a value label's range.
    value_bounds: Vec<Anchor>,
    /// In any other, each such range, and its parts as indices of `parts`.
    value_ranges: Vec<(Range<u32>, Range<usize>)>,
    parts: Vec<Range<u32>>,
}

impl Mover {
    /// Moves everything in `machine`, and leaves its tables to be sorted.
    pub fn follow(&mut self, machine: &mut MachineCode, aligned: &Aligned) {
        self.anchors.clear();
        machine.for_each_offset(|offset, side| {
            self.anchors.push(std::mem::replace(offset, aligned.offsets.map(*offset, side)))
        });
        std::mem::swap(&mut self.source_ranges, &mut machine.source_ranges);
        aligned.move_ranges(&self.source_ranges, &mut machine.source_ranges);
        self.value_bounds.clear();
        self.value_ranges.clear();
        self.parts.clear();
        machine
            .value_labels
            .iter_mut()
            .for_each(|(_, ranges)| self.move_value_ranges(ranges, aligned));
    }

    fn move_value_ranges(
        &mut self,
        ranges: &mut Vec<ValueLocRange>,
        Aligned { offsets, .. }: &Aligned,
    ) {
        if !offsets.is_reordered() {
            // Both bounds follow the next instruction, so that a live value stays live in a pad.
            for bound in ranges.iter_mut().flat_map(|range| [&mut range.start, &mut range.end]) {
                let old = std::mem::replace(bound, offsets.map(*bound, Side::Within));
                self.value_bounds.push(Anchor { old, new: *bound, side: Side::Within });
            }
            return;
        }
        for old in std::mem::take(ranges) {
            let first = self.parts.len();
            self.parts.extend(offsets.ranges(old.start..old.end));
            self.parts[first..].sort_unstable_by_key(|part| part.start);
            ranges.extend(self.parts[first..].iter().map(|&Range { start, end }| ValueLocRange {
                start,
                end,
                ..old
            }));
            self.value_ranges.push((old.start..old.end, first..self.parts.len()));
        }
        ranges.sort_by_key(|range| range.start);
    }

    /// Judges what [`follow`](Self::follow) made of `machine`.
    pub fn check(
        &self,
        machine: &mut MachineCode,
        code: &Code,
        aligned: &Aligned,
        checker: &Checker,
    ) -> Result<(), CheckError> {
        let mut olds = self.anchors.iter();
        let mut verdict = Ok(());
        machine.for_each_offset(|&mut new, side| {
            let &old = olds.next().expect("the same offsets were visited before");
            if let Err(error) = checker.check_anchor(code, aligned, Anchor { old, new, side }) {
                verdict = Err(error);
            }
        });
        verdict?;
        self.value_bounds
            .iter()
            .try_for_each(|&bound| checker.check_anchor(code, aligned, bound))?;
        checker.check_ranges(aligned, &self.source_ranges, &machine.source_ranges)?;
        self.value_ranges.iter().try_for_each(|(old, parts)| {
            checker.check_range(old.clone(), &self.parts[parts.clone()])
        })
    }
}

// These read CLIF, as not every release can.
#[cfg(all(
    test,
    feature = "object",
    not(any(feature = "cranelift-138", feature = "cranelift-139"))
))]
mod tests {
    use super::super::cranelift_codegen::ir::SourceLoc;
    use super::super::cranelift_codegen::{Context, isa, settings};
    use super::super::facts::Lifter;
    use super::super::machine_code::Handler;
    use super::super::{parse_functions, with_block_info};
    use super::*;
    use crate::{OptLevel, Policy};
    use codealign_core::{Aligner, Cfg, Start};

    const FUNCTION: &str = "
    function u0:0(i64, i64) -> i64 tail {
        ss0 = explicit_slot 8
        sig0 = (i64) -> i64 tail
        fn0 = colocated u0:1 sig0
    block0(v0: i64, v1: i64):
        brif v1, block4, block5
    block4:
        v9 = call fn0(v1), stack_map=[i64 @ ss0+0]
        jump block1(v9)
    block5:
        try_call fn0(v0), sig0, block1(ret0), [default: block3(exn0)]
    block1(v2: i64):
        v3 = load.i64 v2
        v4 = udiv v3, v1
        brif v4, block1(v4), block2
    block2:
        return v3
    block3(v5: i64):
        v6 = iadd v5, v1
        return v6
    }";

    /// Puts one kind of record back where it was, and says whether that changed anything.
    type Staleness = fn(&mut MachineCode, &MachineCode) -> bool;

    fn revert<T: PartialEq + Copy>(new: &mut T, old: T) -> bool {
        std::mem::replace(new, old) != old
    }

    const STALE: [(&str, Staleness); 7] = [
        ("relocation", |new, old| {
            revert(&mut new.relocations[0].offset, old.relocations[0].offset)
        }),
        ("trap", |new, old| revert(&mut new.traps[0].offset, old.traps[0].offset)),
        ("call", |new, old| {
            revert(&mut new.call_sites[0].return_address, old.call_sites[0].return_address)
        }),
        ("handler", |new, old| {
            matches!(old.handlers[0], Handler::Default(_))
                && revert(&mut new.handlers[0], old.handlers[0])
        }),
        ("stack map", |new, old| revert(&mut new.stack_maps[0].offset, old.stack_maps[0].offset)),
        ("source ranges", |new, old| {
            std::mem::replace(&mut new.source_ranges, old.source_ranges.clone())
                != old.source_ranges
        }),
        ("one source range", |new, _| new.source_ranges.pop().is_some()),
    ];

    #[test]
    fn stale_metadata_is_caught() {
        for target in ["x86_64", "aarch64"] {
            let flags = settings::Flags::new(settings::builder());
            let isa =
                with_block_info(&*isa::lookup_by_name(target).unwrap().finish(flags).unwrap())
                    .unwrap();
            let mut function = parse_functions(FUNCTION).unwrap().remove(0);
            let insts: Vec<_> = function
                .layout
                .blocks()
                .flat_map(|block| function.layout.block_insts(block))
                .collect();
            (1..)
                .zip(insts)
                .for_each(|(line, inst)| function.set_srcloc(inst, SourceLoc::new(line)));
            let mut context = Context::for_function(function);
            let stock = context.compile(&*isa, &mut Default::default()).unwrap();
            let old = MachineCode::read(stock);
            let mut cfg = Cfg::default();
            let mut aligner = Aligner::default();
            cfg.source.arch = crate::arch_of(isa.triple()).unwrap();
            Lifter::default().lift(&old, &mut cfg).unwrap();
            for (kind, make_stale) in STALE {
                let caught = (0..8).filter(|seed| {
                    let policy: Policy = format!("-fshuffle-blocks={seed}").parse().unwrap();
                    aligner
                        .align(
                            &cfg,
                            &policy.resolve(cfg.source.arch, OptLevel::Speed).unwrap(),
                            Start::Hidden,
                        )
                        .unwrap();
                    let (aligned, checker) = aligner.last();
                    let mut mover = Mover::default();
                    let mut new = old.clone();
                    mover.follow(&mut new, aligned);
                    mover.check(&mut new, &cfg.source, aligned, checker).unwrap();
                    let is_stale = make_stale(&mut new, &old);
                    assert_eq!(
                        mover.check(&mut new, &cfg.source, aligned, checker).is_err(),
                        is_stale,
                        "{target} {kind} {seed}"
                    );
                    is_stale
                });
                assert!(caught.count() > 3, "{target} {kind}");
            }
        }
    }
}
