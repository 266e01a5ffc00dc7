//! What a function's Wasm says about its machine code: where each instruction came from, the branch
//! hints, and the fingerprints that a profile knows it by.
//!
//! A position is an offset in the function's body. Opcodes are those of the binary format.

use codealign_core::Code;
use codealign_core::front_end::{Hint, Origin, OriginKind};
use codealign_core::profile::{Fingerprint, Program};
use wasmparser::{BinaryReader, FunctionBody};

const UNREACHABLE: u8 = 0x00;
const BLOCK: u8 = 0x02;
const LOOP: u8 = 0x03;
const IF: u8 = 0x04;
const ELSE: u8 = 0x05;
const TRY: u8 = 0x06;
const END: u8 = 0x0b;
const BR: u8 = 0x0c;
const BR_IF: u8 = 0x0d;
const BR_TABLE: u8 = 0x0e;
const RETURN: u8 = 0x0f;
const CALL: u8 = 0x10;
const TRY_TABLE: u8 = 0x1f;
const GLOBAL_SET: u8 = 0x24;

/// A function's body.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WasmCode<'a> {
    pub bytes: &'a [u8],
    /// Where it starts in the file.
    pub offset: u32,
}

impl<'a> WasmCode<'a> {
    /// The position and the bytes of each operator.
    fn operators(self) -> impl Iterator<Item = (u32, &'a [u8])> {
        let mut reader =
            FunctionBody::new(BinaryReader::new(self.bytes, 0)).get_operators_reader().ok();
        std::iter::from_fn(move || {
            let reader = reader.as_mut().filter(|reader| !reader.eof())?;
            let (_, start) = reader.read_with_offset().ok()?;
            Some((start as u32, &self.bytes[start..reader.original_position()]))
        })
    }

    /// The checks at a function's entry have a position before its `first` operator. They count as a
    /// `loop`'s, which has the same ones.
    fn opcode_at(self, position: u32, first: u32) -> Option<u8> {
        self.bytes
            .get(position as usize)
            .map(|&opcode| if position < first { LOOP } else { opcode })
    }

    /// The index of the function that each direct call names.
    pub fn callees(self) -> impl Iterator<Item = u32> {
        self.operators().filter_map(|(_, operator)| match operator {
            [CALL, index @ ..] => BinaryReader::new(index, 0).read_var_u32().ok(),
            _ => None,
        })
    }

    fn first_position(self) -> u32 {
        self.operators().next().map_or(0, |(position, _)| position)
    }

    /// Whether an operator starts at each of `offsets` in the file that lies among this body's operators.
    pub fn has_operators_at(self, offsets: impl Iterator<Item = u32>) -> bool {
        let starts: Vec<_> = self.operators().map(|(position, _)| position).collect();
        let end =
            self.operators().last().map_or(0, |(position, bytes)| position + bytes.len() as u32);
        let operators = starts.first().copied().unwrap_or(0)..end;
        let positions = offsets.map(|offset| offset.wrapping_sub(self.offset));
        positions.filter(|it| operators.contains(it)).all(|it| starts.binary_search(&it).is_ok())
    }

    /// Sets the origins of `code`, from the offset in it and the offset in the file at which each starts.
    pub fn describe_origins(self, starts: impl Iterator<Item = (u32, u32)>, code: &mut Code) {
        let mut starts = starts.peekable();
        let size = code.size();
        let first = self.first_position();
        while let Some((start, in_file)) = starts.next() {
            let end = starts.peek().map_or(size, |next| next.0);
            let position = in_file.wrapping_sub(self.offset);
            let kind = match self.opcode_at(position, first) {
                // Inlined code has no position in this body.
                None => continue,
                Some(IF | BR_IF | BR_TABLE) => OriginKind::Branch,
                // The ranges are the calls and the stores.
                Some(UNREACHABLE | RETURN | 0x10..=0x15 | GLOBAL_SET | 0x36..=0x3e) => {
                    OriginKind::Effect
                }
                Some(_) => OriginKind::Other,
            };
            code.origins.push(Origin { code: start..end, position, kind });
        }
    }

    /// Sets the hints of `code`, from the position of each and whether its condition is usually true.
    pub fn describe_hints(self, hints: &[(u32, bool)], code: &mut Code) {
        // For each open block, the hints whose straight way runs to its end.
        let mut open = vec![Vec::new()];
        for (position, operator) in self.operators() {
            match operator[0] {
                BLOCK | LOOP | IF | TRY | TRY_TABLE => open.push(Vec::new()),
                ELSE | END => {
                    let ended = open.pop().unwrap_or_default().into_iter();
                    code.hints
                        .extend(ended.map(|hint| Hint { straight_until: position - 1, ..hint }));
                    open.extend((operator[0] == ELSE).then(Vec::new));
                }
                _ => {}
            }
            if let IF | BR_IF = operator[0]
                && let Ok(index) = hints.binary_search_by_key(&position, |hint| hint.0)
                && let Some(block) = open.last_mut()
            {
                let goes_straight_on = hints[index].1 == (operator[0] == IF);
                block.push(Hint { position, goes_straight_on, straight_until: position });
            }
        }
        code.hints.sort_unstable_by_key(|hint| hint.position);
    }
}

impl Program for WasmCode<'_> {
    fn checksum(&self) -> u32 {
        crc32fast::hash(self.bytes)
    }

    fn runs(&self) -> Vec<(u32, Fingerprint)> {
        let mut runs = Vec::new();
        let mut run = Fingerprint::default();
        for (position, operator) in self.operators() {
            if !matches!(operator[0], BLOCK | LOOP | ELSE | END | BR) {
                run.add(strict_word(operator), loose_word(operator[0]));
            }
            let is_last = matches!(
                operator[0],
                UNREACHABLE | LOOP | IF | ELSE | END | BR | BR_IF | BR_TABLE | RETURN
            );
            if is_last && run != Fingerprint::default() {
                runs.push((position, std::mem::take(&mut run)));
            }
        }
        runs
    }
}

/// The opcode, with its operand if that is short. Indices and long constants, which are mostly
/// addresses, change with edits elsewhere.
fn strict_word(operator: &[u8]) -> u64 {
    let kept = match operator {
        // Loads and stores.
        [0x28..=0x3e, ..] if operator.len() <= 4 => operator,
        // Integer constants.
        [0x41 | 0x42, ..] if operator.len() <= 3 => operator,
        // Opcodes with a prefix.
        [0xfb..=0xfe, _, ..] => &operator[..2],
        _ => &operator[..1],
    };
    kept.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte))
}

/// The kind of operation, unless it is one that a compiler adds and drops freely.
fn loose_word(opcode: u8) -> Option<u64> {
    let kind = match opcode {
        // `nop`, `drop`, locals, integer constants and `i32.eqz`.
        0x01 | 0x1a | 0x20..=0x22 | 0x41 | 0x42 | 0x45 => return None,
        IF => BR_IF,
        // Equality and order, for `i32` and then `i64`.
        0x46 | 0x47 => 0x46,
        0x48..=0x4f => 0x48,
        0x50..=0x52 => 0x51,
        0x53..=0x5a => 0x53,
        other => other,
    };
    Some(kind.into())
}
