//! Writes the edited instructions out, as a function with the source's blocks.

use super::program::{History, Kind};
use super::{Elider, Machine, Refusal};
use crate::arch::Decoder;
use crate::cfg::{Cfg, EdgeKind, Terminator};
use crate::code::{Code, Data, DataKind};
use crate::edit_map::{EditMap, Elision, Image};
use crate::ids::{BlockId, SourceOffset};
use crate::offsets::Side;
use crate::report::{Change, Edit};

const OUT_OF_REACH: Refusal = "a short branch would not reach";

/// The edited bytes so far, and what they stand for.
struct Output {
    bytes: Vec<u8>,
    images: Vec<Image>,
    /// The index of the first piece of data that has not been written.
    next_data: usize,
}

impl Output {
    fn end(&self) -> u32 {
        self.bytes.len() as u32
    }

    /// Makes what was written since `start` the image of `source`.
    fn add_image(&mut self, source: u32, start: u32) {
        let landing = self.images.last().map_or(0, |last| last.end);
        self.images.push(Image { source, landing, start, end: self.end() });
    }

    /// Writes the data that lies before the source offset `limit`.
    fn write_data(&mut self, cfg: &Cfg, limit: u32) {
        while let Some(Data { range, kind }) =
            cfg.data.get(self.next_data).filter(|it| it.range.start < limit)
        {
            self.next_data += 1;
            if *kind == DataKind::Constants {
                // The zeros that keep them aligned go with what comes before.
                let boundary = cfg.source.constant_boundary();
                let zeros = boundary.padding_at(self.end().wrapping_sub(range.start));
                self.bytes.resize((self.end() + zeros) as usize, 0);
            }
            let start = self.end();
            if *kind != DataKind::Padding {
                self.bytes.extend_from_slice(cfg.source.slice(range.clone()));
            }
            self.add_image(range.start, start);
        }
    }
}

impl Elider {
    pub(super) fn assemble(&mut self, cfg: &Cfg, drops_jumps: bool) -> Result<Elision, Refusal> {
        let mut output = Output {
            bytes: std::mem::take(&mut self.cfg.source.bytes),
            images: Vec::with_capacity(cfg.source.bytes.len() / 3),
            next_data: 0,
        };
        output.bytes.clear();
        let emptied = self.write_instructions(cfg, drops_jumps, &mut output)?;
        output.write_data(cfg, u32::MAX);
        output.add_image(cfg.source.size(), output.end());
        let map = EditMap::new(output.images);

        let edited = &mut self.cfg;
        move_facts(&cfg.source, &map, &mut edited.source);
        edited.source.bytes = output.bytes;
        move_blocks(cfg, &map, edited);
        for block in emptied {
            edited.blocks[block].body_end = edited.blocks[block].start;
            edited.blocks[block].terminator = Terminator::Jumps(block.next());
            let edge = edited.edges_of(block).start;
            edited.edges[edge].kind = EdgeKind::Taken;
        }
        for edit in self.edits.iter().filter(|it| it.change == Change::SunkMove) {
            edited.instructions.insert(edit.offset);
        }
        patch_distances(cfg, &map, edited).ok_or(OUT_OF_REACH)?;
        Ok(Elision {
            code: Code::default(),
            map,
            slots: self.program.slots.clone(),
            frame_size: self.machine.frame_size(),
        })
    }

    /// Returns the blocks that were left empty, and so were given a jump.
    fn write_instructions(
        &mut self,
        cfg: &Cfg,
        drops_jumps: bool,
        output: &mut Output,
    ) -> Result<Vec<BlockId>, Refusal> {
        let Self { machine, program, edits, elided_moves, .. } = self;
        edits.clear();
        let mut emptied = Vec::new();
        let mut sunk = 0;
        let mut gone = 0;
        let mut block = BlockId(0);
        let mut block_start = 0;
        for run in program.runs() {
            output.write_data(cfg, cfg.blocks[run.block].start.0);
            for (index, instruction) in run.instructions.iter().enumerate() {
                let start = output.end();
                let is_elided = instruction.kind == Kind::Elided;
                if !is_elided {
                    machine.write(cfg, program, &run.instructions, index, &mut output.bytes)?;
                }
                let change = match instruction.history {
                    History::Relocated if is_elided => continue,
                    History::Relocated => Some(Change::SunkMove),
                    _ if is_elided => Some(Change::ElidedMove),
                    History::Changed => Some(Change::OtherOperands),
                    History::AsCompiled => None,
                };
                edits.extend(change.map(|change| Edit { offset: start, change }));
                if instruction.history == History::Relocated {
                    sunk += 1;
                    continue;
                }
                let source = machine.offset_of(instruction);
                if cfg.starts.contains(source) {
                    block = cfg.block_at(SourceOffset(source));
                    block_start = output.images.last().map_or(0, |last| last.end);
                }
                gone += u32::from(is_elided);
                if is_elided && output.end() == block_start && ends_block(cfg, block, source) {
                    machine.write_idle(drops_jumps, &mut output.bytes);
                    emptied.extend(drops_jumps.then_some(block));
                }
                output.add_image(source, start);
            }
        }
        *elided_moves = gone - sunk;
        Ok(emptied)
    }
}

fn ends_block(cfg: &Cfg, block: BlockId, instruction: u32) -> bool {
    !cfg.instructions.contains_any(instruction + 1..cfg.blocks[block].end.0)
}

/// Gives `edited` the facts of `source`, at their new offsets.
fn move_facts(source: &Code, map: &EditMap, edited: &mut Code) {
    let start = |at: u32| map.map(at, Side::Within);
    let end = |at: u32| map.map(at, Side::End);
    edited.clear();
    edited.arch = source.arch;
    edited.mobility = source.mobility;
    edited.irregularities = source.irregularities;
    edited.probes_from = source.probes_from.map(end);
    edited.allows_case_tests = source.allows_case_tests;
    edited.alignment = source.alignment;
    edited.relocations.extend(source.relocations.iter().map(|&at| start(at)));
    edited.labels.extend(source.labels.iter().map(|&at| start(at)));
    edited.edges.extend(source.edges.iter().map(|&(from, to)| (end(from), start(to))));
    edited.exits.extend(source.exits.iter().map(|&at| end(at)));
    edited.whole.extend(source.whole.iter().map(|range| start(range.start)..end(range.end)));
    edited.requests.extend(source.requests.iter().map(|&(at, mut request)| {
        request.extent = request.extent.with_end(start);
        (start(at), request)
    }));
    edited.cold.extend(source.cold.iter().map(|range| start(range.start)..end(range.end)));
}

fn move_blocks(cfg: &Cfg, map: &EditMap, edited: &mut Cfg) {
    let size = edited.source.size();
    for set in [&mut edited.starts, &mut edited.instructions, &mut edited.glued] {
        set.reset(size);
    }
    edited.blocks.clone_from(&cfg.blocks);
    edited.data.clear();
    for block in &mut edited.blocks {
        let first = map.image_of(block.start.0);
        let has_branch = block.body_end < block.end;
        block.start = SourceOffset(if block.is_code() { first.landing } else { first.start });
        block.end = SourceOffset(map.map(block.end.0, Side::End));
        block.body_end = if has_branch {
            SourceOffset(map.map(block.body_end.0, Side::Start))
        } else {
            block.end
        };
        edited.starts.insert(block.start.0);
        if let Some(kind) = block.data {
            if first.landing < first.start {
                edited
                    .data
                    .push(Data { range: first.landing..first.start, kind: DataKind::Padding });
            }
            edited.data.push(Data { range: block.start.0..block.end.0, kind });
            // The index may now come by any way, so the length that the source proves is stated.
            edited.source.data.push(Data { range: block.start.0..block.end.0, kind });
        }
    }
    edited.starts.insert(size);
    edited.starts.index();
    for image in
        map.images().iter().filter(|it| it.start < it.end && cfg.instructions.contains(it.source))
    {
        edited.instructions.insert(image.start);
    }
    for range in &edited.source.whole {
        edited.glued.insert_all(range.start + 1..range.end.min(size));
    }
    edited.edges.clone_from(&cfg.edges);
    edited.fixups.clone_from(&cfg.fixups);
    for fixup in &mut edited.fixups {
        fixup.at = SourceOffset(map.map(fixup.at.0, Side::Start));
        fixup.target = SourceOffset(image_of_target(cfg, map, fixup.target.0));
    }
}

fn image_of_target(cfg: &Cfg, map: &EditMap, target: u32) -> u32 {
    map.map(target, if cfg.instructions.contains(target) { Side::Landing } else { Side::Start })
}

/// Points each branch, operand and table entry at the image of its target.
fn patch_distances(cfg: &Cfg, map: &EditMap, edited: &mut Cfg) -> Option<()> {
    let bytes = &mut edited.source.bytes;
    for fixup in &edited.fixups {
        let distance = i64::from(fixup.target.0) - i64::from(fixup.at.0);
        fixup.field.patch(&mut bytes[fixup.at.0 as usize..][..fixup.len.into()], distance)?;
    }
    let mut decoder = Decoder::new(cfg.source.arch, &cfg.source.bytes);
    for (old, new) in cfg.blocks.iter().zip(&edited.blocks) {
        if let Terminator::Jumps(target) | Terminator::Branches { taken: target, .. } =
            old.terminator
        {
            let field = decoder.decode(old.body_end.0)?.operand?.field;
            let distance = i64::from(edited.blocks[target].start.0) - i64::from(new.body_end.0);
            field.patch(&mut bytes[new.body_end.0 as usize..new.end.0 as usize], distance)?;
        }
        if old.data == Some(DataKind::Table) {
            for entry in (0..old.end - old.start).step_by(4) {
                let case = cfg.source.table_entry(old.start.0, old.start.0 + entry)?;
                let distance = map.map(case, Side::Landing).wrapping_sub(new.start.0);
                bytes[(new.start.0 + entry) as usize..][..4]
                    .copy_from_slice(&distance.to_le_bytes());
            }
        }
    }
    Some(())
}
