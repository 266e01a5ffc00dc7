//! Proves that aligned code means what its source meant.
//!
//! The checker walks source and output side by side and decodes the output afresh. From the
//! pass it takes only claims, and it tests each one: where the pads are, which source spans
//! are data, and which boundaries were asked for. It never sees blocks, edges or the offset
//! map, and builds its own map as it walks. It accepts when:
//!
//! 1. the output is the source's instructions and data, in order, with pads between;
//! 2. each branch, pc-relative operand and table entry names the image of its old target;
//! 3. control cannot fall or jump into data, nor fall into a pad that is not all NOPs;
//! 4. no pad splits a whole sequence, an exclusive access, or a table from its jump;
//! 5. constants keep their alignment, and each request is met or was over its max skip.
//!
//! [`Checker::check_anchor`] then judges each piece of moved metadata by the same map.

use crate::target::{Decoder, Flow, Inst, Role, word_at};
use crate::{Aligned, Arch, Code, Extent, Origin, Setting, Side, Span, SpanKind, Start};
use std::ops::Range;

/// Why the checker refused some output. Offsets are into the source.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CheckError {
    /// An instruction or datum changed, went missing or was added.
    #[error("the code at offset {0:#x} changed")]
    Changed(u32),
    /// A distance names something other than its old target.
    #[error("the reference at offset {0:#x} lost its target")]
    WrongTarget(u32),
    /// Control can reach data, or fill that is not NOPs.
    #[error("control can reach bytes at offset {0:#x} that are not code")]
    RunsIntoData(u32),
    /// A pad lies inside a sequence that must stay whole.
    #[error("a pad splits the sequence at offset {0:#x}")]
    SplitSequence(u32),
    /// A boundary was not met.
    #[error("the boundary asked for at offset {0:#x} is not met")]
    MissedBoundary(u32),
    /// A piece of metadata is no longer on its instruction, or never was on one.
    #[error("the metadata at offset {0:#x} is not on its instruction")]
    MovedMetadata(u32),
}

/// One offset in a function's metadata, before and after the pass.
#[derive(Clone, Copy, Debug)]
pub struct Anchor {
    /// The source offset.
    pub old: u32,
    /// The output offset.
    pub new: u32,
    /// What it is attached to.
    pub side: Side,
}

const NOWHERE: u32 = u32::MAX;

/// The images of one source offset.
#[derive(Clone, Copy, Debug)]
struct Image {
    start: u32,
    end: u32,
}

/// A distance to be judged once every image is known.
#[derive(Clone, Copy, Debug)]
struct Link {
    at: u32,
    old_target: i64,
    new_target: i64,
    runs: bool,
}

/// Judges the pass's output. Reuse one to reuse its memory.
#[derive(Debug, Default)]
pub struct Checker {
    images: Vec<Image>,
    links: Vec<Link>,
}

/// The checker's place in both versions of a function.
struct Walk<'a> {
    code: &'a Code,
    output: &'a [u8],
    old_decoder: Decoder<'a>,
    new_decoder: Decoder<'a>,
    old: u32,
    new: u32,
    falls_through: bool,
    /// The offset of an exclusive load whose store has not come yet.
    exclusive: Option<u32>,
    last_pad: Option<u32>,
}

impl Checker {
    /// Judges `aligned` as the output for `code`, laid out at `start`.
    pub fn check(
        &mut self,
        code: &Code,
        aligned: &Aligned,
        start: Start,
    ) -> Result<(), CheckError> {
        let entry = match start {
            Start::At(offset) => offset + aligned.gap.len() as u64,
            Start::Hidden => 0,
        };
        self.images.clear();
        self.images.resize(code.bytes.len() + 1, Image { start: NOWHERE, end: NOWHERE });
        self.links.clear();
        self.walk(code, aligned, entry)?;
        self.check_links(code, aligned)?;
        self.check_whole(code, aligned)?;
        self.check_requests(code, aligned, entry)?;
        tracing::debug!(references = self.links.len(), "accepted");
        Ok(())
    }

    /// Judges one moved offset of the function last checked.
    #[inline]
    pub fn check_anchor(&self, Anchor { old, new, side }: Anchor) -> Result<(), CheckError> {
        let holds = match (side, self.images.get(old as usize)) {
            (_, None) => side == Side::Within,
            (Side::End, Some(image)) => image.end == new,
            (Side::Within, Some(image)) if image.start == NOWHERE => self.stays_within(old, new),
            (_, Some(image)) => image.start == new,
        };
        if holds { Ok(()) } else { Err(CheckError::MovedMetadata(old)) }
    }

    /// Whether `new` is as far into its instruction as `old` was, or as far as it can be.
    fn stays_within(&self, old: u32, new: u32) -> bool {
        let (before, after) = self.images.split_at(old as usize);
        let start = before.iter().rev().zip(1..).find(|(image, _)| image.start != NOWHERE);
        let end = after.iter().find(|image| image.end != NOWHERE);
        start
            .zip(end)
            .is_some_and(|((first, into), last)| new == (first.start + into).min(last.end))
    }

    fn walk(&mut self, code: &Code, aligned: &Aligned, entry: u64) -> Result<(), CheckError> {
        let mut walk = Walk {
            code,
            output: &aligned.bytes,
            old_decoder: Decoder::new(code.arch, &code.bytes),
            new_decoder: Decoder::new(code.arch, &aligned.bytes),
            old: 0,
            new: 0,
            falls_through: true,
            exclusive: None,
            last_pad: None,
        };
        let mut pads = aligned.pads.iter().peekable();
        let mut spans = aligned.spans.iter().peekable();
        self.images[0].end = 0;
        loop {
            let (seam, end) = (walk.old, walk.new);
            while let Some(span) =
                spans.next_if(|span| span.range.start == walk.old && span.kind == SpanKind::Padding)
            {
                walk.drop_padding(&span.range)?;
            }
            while let Some(pad) = pads.next_if(|pad| pad.offset == walk.new) {
                walk.skip_pad(pad.len)?;
            }
            self.images[seam as usize..=walk.old as usize].fill(Image { start: walk.new, end });
            if walk.old == code.len() {
                break;
            }
            if let Some(span) = spans.next_if(|span| span.range.start == walk.old) {
                self.walk_data(&mut walk, span, entry, end)?;
                continue;
            }
            let old_limit = spans.peek().map_or(code.len(), |span| span.range.start);
            let new_limit = pads.peek().map_or(NOWHERE, |pad| pad.offset);
            loop {
                self.walk_instruction(&mut walk)?;
                if walk.old >= old_limit || walk.new >= new_limit {
                    break;
                }
                self.images[walk.old as usize] = Image { start: walk.new, end: walk.new };
            }
            if walk.old > old_limit {
                return Err(CheckError::RunsIntoData(old_limit));
            }
        }
        let finished = walk.new as usize == aligned.bytes.len()
            && pads.peek().is_none()
            && spans.peek().is_none();
        if finished { Ok(()) } else { Err(CheckError::Changed(walk.old)) }
    }

    fn walk_data(
        &mut self,
        walk: &mut Walk,
        span: &Span,
        entry: u64,
        previous_end: u32,
    ) -> Result<(), CheckError> {
        let Range { start, end } = span.range;
        let changed = CheckError::Changed(start);
        let old = walk
            .code
            .bytes
            .get(start as usize..end as usize)
            .filter(|old| !old.is_empty())
            .ok_or(changed.clone())?;
        let new = walk
            .output
            .get(walk.new as usize..walk.new as usize + old.len())
            .ok_or(changed.clone())?;
        if walk.falls_through {
            return Err(CheckError::RunsIntoData(start));
        }
        if span.kind == SpanKind::Table {
            if walk.new != previous_end {
                return Err(CheckError::SplitSequence(start));
            }
            for at in (0..end - start).step_by(4) {
                let target = |table, base: u32| {
                    Some(i64::from(base) + i64::from(word_at(table, at)? as i32))
                };
                let (old_target, new_target) =
                    target(old, start).zip(target(new, walk.new)).ok_or(changed.clone())?;
                self.links.push(Link { at: start + at, old_target, new_target, runs: true });
            }
        } else if old != new {
            return Err(changed);
        }
        // A far symbol's literal is relocated, and was never aligned.
        let moved = (entry + u64::from(walk.new)).wrapping_sub(start.into());
        if span.kind == SpanKind::Constants
            && !walk.code.constant_boundary().holds(moved)
            && !walk.code.is_relocated(start)
        {
            return Err(CheckError::MissedBoundary(start));
        }
        for (image, new) in
            self.images[start as usize + 1..end as usize].iter_mut().zip(walk.new + 1..)
        {
            *image = Image { start: new, end: new };
        }
        (walk.old, walk.new) = (end, walk.new + end - start);
        Ok(())
    }

    #[inline]
    fn walk_instruction(&mut self, walk: &mut Walk) -> Result<(), CheckError> {
        let at = walk.old;
        let new = walk.new_decoder.decode_afresh(walk.new).ok_or(CheckError::Changed(at))?;
        let new_bytes = &walk.output[walk.new as usize..][..new.len as usize];
        let is_same = walk.code.bytes[at as usize..].starts_with(new_bytes);
        walk.falls_through = new.flow.falls_through();
        match new.role {
            Role::LoadExclusive => walk.exclusive = Some(at),
            Role::StoreExclusive => {
                if let Some(load) = walk
                    .exclusive
                    .take()
                    .filter(|&load| walk.last_pad > Some(load) && at - load < 128)
                {
                    return Err(CheckError::SplitSequence(load));
                }
            }
            _ => {}
        }
        let (old_len, new_len) = match new.operand {
            None if is_same => (new.len, new.len),
            None => return Err(CheckError::Changed(at)),
            Some(_) => self.walk_reference(walk, new, is_same)?,
        };
        walk.old += old_len;
        walk.new += new_len;
        Ok(())
    }

    /// Compares an instruction that has a pc-relative operand; returns its old and new sizes.
    fn walk_reference(
        &mut self,
        walk: &mut Walk,
        new: Inst,
        is_same: bool,
    ) -> Result<(u32, u32), CheckError> {
        let (code, at) = (walk.code, walk.old);
        let changed = || CheckError::Changed(at);
        let old =
            if is_same { new } else { walk.old_decoder.decode_afresh(at).ok_or_else(changed)? };
        let (old_operand, new_operand) = old.operand.zip(new.operand).ok_or_else(changed)?;
        let old_target = i64::from(at) + old_operand.distance;
        // Whoever lays out the whole binary looks after distances between its functions.
        let leaves =
            code.origin != Origin::Compiler && !(0..code.len().into()).contains(&old_target);
        if leaves || code.is_relocated(at + old_operand.field.position(old.len)) {
            return if is_same { Ok((old.len, new.len)) } else { Err(changed()) };
        }
        let mut link = Link {
            at,
            old_target,
            new_target: i64::from(walk.new) + new_operand.distance,
            runs: matches!(old.flow, Flow::Branch | Flow::Jump),
        };
        let mut new_len = new.len;
        if !is_same {
            let old_shape = shape(code.arch, code.slice(at..at + old.len), old);
            let new_shape =
                shape(code.arch, &walk.output[walk.new as usize..][..new.len as usize], new);
            if old_shape != new_shape {
                // The only other form is aarch64's opposite branch over a jump.
                let jump = walk
                    .new_decoder
                    .decode_afresh(walk.new + 4)
                    .filter(|jump| jump.flow == Flow::Jump);
                let is_opposite = code.arch == Arch::Aarch64
                    && old.flow == Flow::Branch
                    && old_shape ^ new_shape == aarch64_sense(old_shape);
                let far = jump
                    .and_then(|jump| jump.operand)
                    .filter(|_| is_opposite && new_operand.distance == 8)
                    .ok_or_else(changed)?;
                link.new_target = i64::from(walk.new) + 4 + far.distance;
                new_len = 8;
            }
        }
        self.links.push(link);
        Ok((old.len, new_len))
    }

    fn check_links(&self, code: &Code, aligned: &Aligned) -> Result<(), CheckError> {
        let kind_at = |at: u32| {
            let span =
                aligned.spans.get(aligned.spans.partition_point(|span| span.range.end <= at));
            span.filter(|span| span.range.start <= at).map(|span| span.kind)
        };
        for link in &self.links {
            let image =
                usize::try_from(link.old_target).ok().and_then(|target| self.images.get(target));
            if image.is_none_or(|image| i64::from(image.start) != link.new_target) {
                return Err(CheckError::WrongTarget(link.at));
            }
            match kind_at(link.old_target as u32) {
                // A compiler's instruction that reads dropped bytes would now read others.
                Some(SpanKind::Padding) if !link.runs && code.origin == Origin::Compiler => {
                    return Err(CheckError::WrongTarget(link.at));
                }
                Some(SpanKind::Padding) | None => {}
                Some(_) if link.runs => {
                    return Err(CheckError::RunsIntoData(link.old_target as u32));
                }
                Some(_) => {}
            }
        }
        Ok(())
    }

    fn check_whole(&self, code: &Code, aligned: &Aligned) -> Result<(), CheckError> {
        for range in code.whole.iter().filter(|range| range.len() > 1 && !aligned.pads.is_empty()) {
            let mut inside =
                self.images.iter().take(range.end as usize).skip(range.start as usize + 1);
            if inside.any(|image| image.start != image.end) {
                return Err(CheckError::SplitSequence(range.start));
            }
        }
        Ok(())
    }

    fn check_requests(&self, code: &Code, aligned: &Aligned, entry: u64) -> Result<(), CheckError> {
        if !code.bytes.is_empty()
            && (aligned.alignment < code.alignment || !code.alignment.holds(entry))
        {
            return Err(CheckError::MissedBoundary(0));
        }
        for &(at, request) in &aligned.requests {
            let image = self.images.get(at as usize).ok_or(CheckError::MissedBoundary(at))?;
            let free = if at == 0 {
                entry - aligned.gap.len() as u64
            } else {
                entry + u64::from(image.end)
            };
            let start = entry + u64::from(image.start);
            let is_excused = match (request.extent, request.max_skip) {
                (Extent::Clear(end), _) => self.images.get(end as usize).is_some_and(|last| {
                    let first_boundary = start + u64::from(request.boundary.gap(start as u32));
                    entry + u64::from(last.end) < first_boundary
                }),
                (_, Some(most)) => {
                    let lead = if at == 0 { aligned.gap_lead } else { lead_at(aligned, image.end) };
                    request.boundary.gap((free as u32).wrapping_add(lead)) > most
                }
                (_, None) => false,
            };
            let is_met = request.boundary.holds(start);
            if aligned.alignment < request.boundary || !(is_met || is_excused) {
                return Err(CheckError::MissedBoundary(at));
            }
        }
        Ok(())
    }
}

impl Walk<'_> {
    /// Steps over source padding, which must not have done anything.
    fn drop_padding(&mut self, range: &Range<u32>) -> Result<(), CheckError> {
        let is_inert = !self.falls_through || only_nops(&mut self.old_decoder, range.clone());
        if !is_inert || range.end > self.code.len() || range.is_empty() {
            return Err(CheckError::Changed(range.start));
        }
        self.old = range.end;
        Ok(())
    }

    fn skip_pad(&mut self, len: u32) -> Result<(), CheckError> {
        let pad = self.new..self.new.saturating_add(len);
        if !self.code.arch.instruction_boundary().holds(len.into())
            || pad.end as usize > self.output.len()
        {
            return Err(CheckError::Changed(self.old));
        }
        if self.falls_through && !only_nops(&mut self.new_decoder, pad.clone()) {
            return Err(CheckError::RunsIntoData(self.old));
        }
        (self.new, self.last_pad) = (pad.end, Some(self.old));
        Ok(())
    }
}

/// The size of the pads at `offset` that serve no request, and so come before a max skip.
fn lead_at(aligned: &Aligned, offset: u32) -> u32 {
    let mut end = offset;
    for pad in &aligned.pads[aligned.pads.partition_point(|pad| pad.offset < offset)..] {
        if pad.offset != end || !matches!(pad.setting, Setting::Fit | Setting::Shift) {
            break;
        }
        end += pad.len;
    }
    end - offset
}

fn only_nops(decoder: &mut Decoder, mut range: Range<u32>) -> bool {
    while let Some(nop) = decoder
        .decode_afresh(range.start)
        .filter(|inst| !range.is_empty() && inst.role == Role::Nop)
    {
        range.start += nop.len;
    }
    range.start == range.end
}

/// An instruction without its distance. Both sizes of an x86-64 branch have one shape.
fn shape(arch: Arch, bytes: &[u8], inst: Inst) -> u128 {
    let mut shape = [0; 16];
    match (arch, bytes) {
        (Arch::X86_64, [0xeb, _] | [0xe9, _, _, _, _]) => shape[0] = 0xeb,
        (Arch::X86_64, [opcode @ 0x70..=0x7f, _] | [0x0f, opcode @ 0x80..=0x8f, _, _, _, _]) => {
            shape[0] = 0x70 | opcode & 0xf
        }
        _ => {
            shape[15] = bytes.len() as u8;
            let copy = &mut shape[..bytes.len()];
            copy.copy_from_slice(bytes);
            if let Some(operand) = inst.operand {
                operand.field.patch(copy, 0);
            }
        }
    }
    u128::from_le_bytes(shape)
}

/// The bit that negates an aarch64 conditional branch.
fn aarch64_sense(shape: u128) -> u128 {
    if shape >> 24 & 0xff == 0x54 { 1 } else { 1 << 24 }
}
