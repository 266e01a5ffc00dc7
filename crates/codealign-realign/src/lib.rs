//! Re-pads Alpha objects and archives that someone else compiled.
//!
//! This is the audit's lifter and the shared pipeline, plus the bookkeeping of an ELF file.
//! It is for Alpha only, whose compilers leave a relocation on nearly every distance but a branch.

mod elf;
mod moves;
mod proof;

use anyhow::{Context, Result, anyhow, bail, ensure};
use ar_archive_writer::{
    ArchiveKind, DEFAULT_OBJECT_READER, NewArchiveMember, write_archive_to_stream,
};
use codealign_audit::Section;
use codealign_audit::for_realign::{Relayout, Stretch, WorkingMemory, relayout_object};
use codealign_audit::for_realign::{arch_of, is_archive, is_slim_lto, open_archive};
use codealign_core::{Arch, Policy, Rules, Side};
use moves::Moves;
use object::{FileKind, Object, ObjectKind, ObjectSymbol};
use rayon::prelude::*;
use serde::Serialize;

/// A re-padded object or archive.
#[derive(Debug, Default, Serialize)]
pub struct Realigned {
    /// The new file.
    #[serde(skip)]
    pub bytes: Vec<u8>,
    /// The size of its text before.
    pub text_bytes_before: u64,
    /// The size of its text now.
    pub text_bytes: u64,
    /// The functions that moved whole, with their alignment kept.
    pub moved_whole: Vec<Exception>,
    /// The members of an archive that were copied unchanged.
    pub copied: Vec<Exception>,
}

/// Something that was not re-padded.
#[derive(Debug, Serialize)]
pub struct Exception {
    /// Its name.
    pub name: String,
    /// Why not.
    pub reason: String,
}

/// Re-pads the object or archive in `bytes`.
pub fn realign(bytes: &[u8], policy: &Policy) -> Result<Realigned> {
    let rules = policy.resolve_for_binary(Arch::Alpha)?;
    let realigned = if is_archive(bytes) {
        realign_archive(bytes, &rules)?
    } else {
        realign_object(&mut WorkingMemory::default(), bytes, &rules)?
            .map_err(|refusal| refusal.reason)?
    };
    if rules.is_strict()
        && let Some(Exception { name, reason }) =
            realigned.copied.iter().chain(&realigned.moved_whole).next()
    {
        bail!("--strict: {name} cannot be re-padded: {reason}");
    }
    Ok(realigned)
}

/// Why an Alpha object must stay as it is, and the size of its text.
struct Refusal {
    reason: anyhow::Error,
    text_bytes: u64,
}

fn realign_object(
    memory: &mut WorkingMemory,
    bytes: &[u8],
    rules: &Rules,
) -> Result<Result<Realigned, Refusal>> {
    let file = object::File::parse(bytes).context("cut short, or no object file")?;
    ensure!(
        arch_of(&file) == Some(Arch::Alpha),
        "only Alpha objects can be re-padded, as others hold distances with no relocation: `audit --what-if` shows what a recompile would save"
    );
    ensure!(file.kind() == ObjectKind::Relocatable, "it is linked already: re-pad its objects");
    if is_slim_lto(&file) {
        return Ok(Err(Refusal {
            reason: anyhow!("an object for LTO has no machine code yet"),
            text_bytes: 0,
        }));
    }
    // The archive writer would panic on such a name.
    file.symbols().try_for_each(|symbol| symbol.name_bytes().map(drop))?;
    let sections = Section::all_of("", &file, None, None, None)?;
    let text_bytes_before = sections.iter().map(Section::size).sum();
    let rewritten =
        relayout_object(memory, &sections.iter().collect::<Vec<_>>(), rules).and_then(|layouts| {
            let moves = Moves::new(sections.iter().map(|section| section.index).zip(&layouts));
            let doubts = layouts
                .iter()
                .flat_map(|layout| &layout.moved)
                .filter_map(|moved| moved.doubt.clone());
            let rewritten = elf::rewrite(bytes, &moves)?;
            proof::prove(bytes, &rewritten, &claims(&sections, &layouts, rules))
                .context("the checker refused the output")?;
            Ok(Realigned {
                bytes: rewritten,
                text_bytes_before,
                text_bytes: layouts.iter().map(|layout| layout.size).sum(),
                moved_whole: doubts.map(|(name, reason)| Exception { name, reason }).collect(),
                copied: Vec::new(),
            })
        });
    Ok(rewritten.map_err(|reason| Refusal { reason, text_bytes: text_bytes_before }))
}

fn claims<'a>(sections: &'a [Section], layouts: &[Relayout], rules: &Rules) -> proof::Claims<'a> {
    let claim = |(section, layout): (&'a Section, &Relayout)| {
        let image = |at: u32| {
            let start = layout.map(at, Side::Start);
            (layout.map(at + 4, Side::End) == start + 4).then_some(start)
        };
        let kept = |(index, stretch): (usize, &Stretch)| {
            (stretch.range().start, section.kept_alignment(index, rules))
        };
        let claim = proof::Claim {
            images: (0..section.size() as u32).step_by(4).map(image).collect(),
            holds: section.hazards.as_ref().map_or(&[], |hazards| &hazards.holds),
            alignments: section.stretches.iter().enumerate().map(kept).collect(),
        };
        (section.index, claim)
    };
    sections.iter().zip(layouts).map(claim).collect()
}

fn realign_archive(bytes: &[u8], rules: &Rules) -> Result<Realigned> {
    let archive = open_archive(bytes)?;
    ensure!(!archive.is_thin(), "a thin archive holds no code to re-pad: name its members");
    let members = archive.members().collect::<Result<Vec<_>, _>>()?;
    let realign = |memory: &mut WorkingMemory, member: &object::read::archive::ArchiveMember| {
        let name = String::from_utf8_lossy(member.name()).into_owned();
        let old = member.data(bytes)?;
        let copy = |reason, text_bytes| Realigned {
            bytes: old.to_vec(),
            text_bytes_before: text_bytes,
            text_bytes,
            moved_whole: Vec::new(),
            copied: vec![Exception { name: name.clone(), reason }],
        };
        let realigned = match FileKind::parse(old) {
            Err(_) => copy("it is no object file".into(), 0),
            Ok(_) => realign_object(memory, old, rules).context(name.clone())?.unwrap_or_else(
                |refusal| copy(format!("{:#}", refusal.reason), refusal.text_bytes),
            ),
        };
        Ok((name, realigned))
    };
    let realigned =
        members.par_iter().map_init(WorkingMemory::default, realign).collect::<Result<Vec<_>>>()?;

    let mut whole = Realigned::default();
    let mut new_members = Vec::new();
    for ((name, object), member) in realigned.into_iter().zip(&members) {
        whole.text_bytes_before += object.text_bytes_before;
        whole.text_bytes += object.text_bytes;
        whole.moved_whole.extend(object.moved_whole.into_iter().map(|function| Exception {
            name: format!("{} in {name}", function.name),
            ..function
        }));
        whole.copied.extend(object.copied);
        let [uid, gid, perms] = [member.uid(), member.gid(), member.mode().or(Some(0o644))]
            .map(|field| field.unwrap_or(0) as u32);
        new_members.push(NewArchiveMember {
            mtime: member.date().unwrap_or(0),
            uid,
            gid,
            perms,
            ..NewArchiveMember::new(object.bytes, &DEFAULT_OBJECT_READER, stand_in(member.name()))
        });
    }
    let mut out = std::io::Cursor::new(Vec::with_capacity(bytes.len()));
    write_archive_to_stream(&mut out, &new_members, ArchiveKind::Gnu, false, Some(false))?;
    let mut out = out.into_inner();
    let mut names = Vec::new();
    for (written, new) in open_archive(&out)?.members().zip(&new_members) {
        let written = written?;
        ensure!(written.data(&*out)? == (*new.buf).as_ref(), "the archive does not read back");
        names.push(written.name().as_ptr().addr() - out.as_ptr().addr());
    }
    for (at, member) in names.into_iter().zip(&members) {
        out[at..][..member.name().len()].copy_from_slice(member.name());
    }
    Ok(Realigned { bytes: out, ..whole })
}

/// The archive writer takes only UTF-8, so it gets a name of the same length to be written over.
/// It shares the bytes of equal names, so the stand-in depends on every byte.
fn stand_in(name: &[u8]) -> String {
    String::from_utf8(name.to_vec()).unwrap_or_else(|_| {
        let mut hasher = std::hash::DefaultHasher::new();
        std::hash::Hash::hash(name, &mut hasher);
        format!("{:x}", std::hash::Hasher::finish(&hasher))
            .chars()
            .cycle()
            .take(name.len())
            .collect()
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use object::ObjectSection;

    #[test]
    fn no_bit_that_matters_can_change_unnoticed() {
        let text = [
            include_str!("../../../tests/programs/frames.clif"),
            include_str!("../../../tests/filetests/table.clif"),
        ];
        let input =
            codealign_driver::Input::from_bytes("in".as_ref(), text.concat().into()).unwrap();
        let compiled = codealign_driver::compile(
            &input,
            &"alpha".parse().unwrap(),
            &Policy::default(),
            Default::default(),
        );
        let old = compiled.unwrap().file;
        let rules = "-align-all-blocks=5"
            .parse::<Policy>()
            .unwrap()
            .resolve_for_binary(Arch::Alpha)
            .unwrap();
        let sections =
            Section::all_of("", &object::File::parse(&*old).unwrap(), None, None, None).unwrap();
        let layouts =
            relayout_object(&mut WorkingMemory::default(), &Vec::from_iter(&sections), &rules)
                .unwrap();
        let new =
            elf::rewrite(&old, &Moves::new([sections[0].index].into_iter().zip(&layouts))).unwrap();
        let claims = claims(&sections, &layouts, &rules);
        proof::prove(&old, &new, &claims).unwrap();

        let file = object::File::parse(&*new).unwrap();
        let range = |name| file.section_by_name(name).unwrap().file_range().unwrap();
        let all = |name| (range(name).0..range(name).0 + range(name).1).collect::<Vec<_>>();
        let words = claims[&sections[0].index].images.iter().flatten();
        let code =
            words.flat_map(|&at| (0..4).map(move |byte| range(".text").0 + u64::from(at + byte)));
        // The first symbol is a null one.
        let tables = [
            all(".rela.text"),
            all(".rela.rodata"),
            all(".rela.eh_frame"),
            all(".rodata"),
            all(".symtab")[24..].to_vec(),
        ];
        let survives = |at: &u64| {
            let mut wrong = new.clone();
            wrong[*at as usize] ^= 0x44;
            proof::prove(&old, &wrong, &claims).is_ok()
        };
        assert_eq!(code.chain(tables.concat()).filter(survives).collect::<Vec<_>>(), [0; 0]);
        // A frame left as it was, when its code has moved.
        let stale = object::File::parse(&*old)
            .unwrap()
            .section_by_name(".eh_frame")
            .unwrap()
            .data()
            .unwrap();
        let mut wrong = new.clone();
        wrong[range(".eh_frame").0 as usize..][..stale.len()].copy_from_slice(stale);
        assert!(proof::prove(&old, &wrong, &claims).is_err());
    }
}
