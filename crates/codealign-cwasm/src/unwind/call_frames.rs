//! DWARF's call frame information, which is patched in place.

use super::function_at;
use crate::info::Function;
use crate::tables::{Metadata, Placed};
use gimli::constants as dw;
use gimli::{
    BaseAddresses, CallFrameInstruction, CieOrFde, EndianSlice, LittleEndian, Reader, UnwindSection,
};

type Bytes<'a> = EndianSlice<'a, LittleEndian>;

/// An instruction that moves on to the next rule's place.
#[derive(Clone, Copy, Debug)]
struct Advance {
    /// Where its distance is in the section, and how many bits that has.
    at: usize,
    bits: u32,
}

/// The description of one function.
#[derive(Debug)]
pub(crate) struct Description {
    /// Where the function's address is in the section. Its size follows, and both have eight bytes.
    pub address_at: usize,
    pub address: u64,
    pub size: u64,
    /// The bytes of code that an advance of one stands for.
    unit: u32,
    advances: Vec<Advance>,
    /// The offset in the function that each advance leads to.
    pub points: Vec<u32>,
}

/// The descriptions in `section`, whose bytes are `bytes`.
pub(crate) fn read<'a>(
    section: &impl UnwindSection<Bytes<'a>>,
    bytes: &[u8],
    bases: &BaseAddresses,
) -> Option<Vec<Description>> {
    let mut descriptions = Vec::new();
    let mut entries = section.entries(bases);
    while let Some(entry) = entries.next().ok()? {
        let CieOrFde::Fde(partial) = entry else { continue };
        let fde = partial.parse(UnwindSection::cie_from_offset).ok()?;
        let cie = fde.cie();
        let has_long_addresses =
            cie.fde_address_encoding().is_none_or(|it| it == dw::DW_EH_PE_pcrel);
        if !has_long_addresses
            || cie.encoding().format != gimli::Format::Dwarf32
            || cie.address_size() != 8
            || cie.has_lsda()
        {
            return None;
        }
        let mut description = Description {
            address_at: fde.offset() + 8,
            address: fde.initial_address(),
            size: fde.len(),
            unit: u32::try_from(cie.code_alignment_factor()).ok().filter(|&unit| unit > 0)?,
            advances: Vec::new(),
            points: Vec::new(),
        };
        let start = description.address_at + 16 + usize::from(cie.augmentation().is_some());
        description.find_advances(bytes, start..fde.offset() + 4 + fde.entry_len())?;
        descriptions.push(description);
    }
    Some(descriptions)
}

impl Description {
    /// gimli does not say where each instruction lies, so this steps over those that Cranelift writes.
    fn find_advances(
        &mut self,
        section: &[u8],
        instructions: std::ops::Range<usize>,
    ) -> Option<()> {
        let mut rest = Bytes::new(section.get(instructions.clone())?, LittleEndian);
        while !rest.is_empty() {
            let at = instructions.end - rest.len();
            let opcode = rest.read_u8().ok()?;
            let packed = if opcode >= 0x40 { opcode & 0xc0 } else { opcode };
            let (advance, units) = match dw::DwCfa(packed) {
                dw::DW_CFA_advance_loc => (Advance { at, bits: 6 }, u32::from(opcode & 0x3f)),
                dw::DW_CFA_advance_loc1 => {
                    (Advance { at: at + 1, bits: 8 }, rest.read_u8().ok()?.into())
                }
                dw::DW_CFA_advance_loc2 => {
                    (Advance { at: at + 1, bits: 16 }, rest.read_u16().ok()?.into())
                }
                other => {
                    skip_operands(other, &mut rest)?;
                    continue;
                }
            };
            let last = self.points.last().copied().unwrap_or(0);
            self.points.push(
                last.checked_add(units.checked_mul(self.unit)?)
                    .filter(|&it| u64::from(it) <= self.size)?,
            );
            self.advances.push(advance);
        }
        Some(())
    }

    /// Gives it a new size and new points. Fails if a distance has outgrown its field.
    pub fn patch(&self, section: &mut [u8], size: u32, points: &[u32]) -> Option<()> {
        section[self.address_at + 8..][..8].copy_from_slice(&u64::from(size).to_le_bytes());
        let mut last = 0;
        for (&Advance { at, bits }, &point) in self.advances.iter().zip(points) {
            let units =
                Some(point.checked_sub(last)? / self.unit).filter(|units| units >> bits == 0)?;
            match bits {
                6 => section[at] = dw::DW_CFA_advance_loc.0 | units as u8,
                _ => section[at..][..bits as usize / 8]
                    .copy_from_slice(&units.to_le_bytes()[..bits as usize / 8]),
            }
            last = point;
        }
        Some(())
    }
}

fn skip_operands(opcode: dw::DwCfa, rest: &mut Bytes) -> Option<()> {
    let numbers = match opcode {
        dw::DW_CFA_nop | dw::DW_CFA_restore | dw::DW_CFA_AARCH64_negate_ra_state => 0,
        dw::DW_CFA_offset
        | dw::DW_CFA_def_cfa_register
        | dw::DW_CFA_def_cfa_offset
        | dw::DW_CFA_val_expression => 1,
        dw::DW_CFA_offset_extended | dw::DW_CFA_offset_extended_sf | dw::DW_CFA_def_cfa => 2,
        _ => return None,
    };
    (0..numbers).try_for_each(|_| rest.skip_leb128()).ok()?;
    if opcode == dw::DW_CFA_val_expression {
        let len = usize::try_from(rest.read_uleb128().ok()?).ok()?;
        rest.skip(len).ok()?;
    }
    Some(())
}

/// `.eh_frame`, whose addresses are distances from themselves to the text.
#[derive(Debug)]
pub(crate) struct EhFrame<'a> {
    section: &'a [u8],
    /// Each description, after the index of its function.
    descriptions: Vec<(usize, Description)>,
}

impl<'a> EhFrame<'a> {
    /// `base` is how far after the start of the text the section lies.
    pub(super) fn read(
        section: &'a [u8],
        base: u32,
        functions: &[Function],
        metadata: &mut [Metadata],
    ) -> Option<Self> {
        let mut descriptions = Vec::<(usize, Description)>::new();
        let bases = BaseAddresses::default().set_eh_frame(base.into());
        for description in read(&parse(section), section, &bases)? {
            let last = descriptions.last().map(|it| it.0);
            let function = function_at(functions, u32::try_from(description.address).ok()?, last)?;
            if description.size != functions[function].range.len() as u64 {
                return None;
            }
            metadata[function].unwind_points.clone_from(&description.points);
            descriptions.push((function, description));
        }
        Some(Self { section, descriptions })
    }

    pub(super) fn write(&self, functions: &[Placed], base: u32) -> Option<Vec<u8>> {
        let mut section = self.section.to_vec();
        for (function, description) in &self.descriptions {
            let (range, metadata) = &functions[*function];
            let distance = i64::from(range.start) - i64::from(base) - description.address_at as i64;
            section[description.address_at..][..8].copy_from_slice(&distance.to_le_bytes());
            description.patch(&mut section, range.len() as u32, &metadata.unwind_points)?;
        }
        Some(section)
    }

    /// This goes by gimli's own reading of the instructions.
    pub(super) fn has_same_rules(&self, other: &Self) -> bool {
        let rules = self.rules();
        self.descriptions.iter().map(|it| it.0).eq(other.descriptions.iter().map(|it| it.0))
            && rules.is_some()
            && rules == other.rules()
    }

    /// Each description's instructions, with no distances. `None` unless those add up to its points.
    fn rules(&self) -> Option<Vec<CallFrameInstruction<usize>>> {
        let section = parse(self.section);
        let bases = BaseAddresses::default().set_eh_frame(0);
        let mut rules = Vec::new();
        for (_, description) in &self.descriptions {
            let offset = gimli::EhFrameOffset(description.address_at - 8);
            let fde =
                section.fde_from_offset(&bases, offset, UnwindSection::cie_from_offset).ok()?;
            let mut instructions = fde.instructions(&section, &bases);
            let mut points = description.points.iter();
            let mut place = 0;
            while let Some(mut instruction) = instructions.next().ok()? {
                if let CallFrameInstruction::AdvanceLoc { delta } = &mut instruction {
                    place += std::mem::take(delta) * description.unit;
                    points.next().filter(|&&point| point == place)?;
                }
                rules.push(instruction);
            }
        }
        Some(rules)
    }
}

fn parse(section: &[u8]) -> gimli::EhFrame<Bytes<'_>> {
    let mut section = gimli::EhFrame::new(section, LittleEndian);
    section.set_address_size(8);
    section.set_vendor(gimli::Vendor::AArch64);
    section
}
