//! Flags: any text, and any valid policy.

use arbitrary::{Result, Unstructured};
use codealign_core::{Arch, Host, OptLevel, Policy};

pub(crate) const ARCHES: [Arch; 3] = [Arch::X86_64, Arch::Aarch64, Arch::Alpha];

/// Valid flags for every target. Each `N` stands for an exponent, and each `B` for bytes.
const FLAGS: &str = "-malign-functions=N -malign-jumps=N -malign-loops=N -falign-functions=B:B \
    -falign-jumps=B:B:B -falign-loops=B:B:B:B -falign-labels=B:B -flimit-function-alignment \
    -fmin-function-alignment=B -align-all-blocks=N -align-all-nofallthru-blocks=N -prefalign=N \
    -max-bytes-for-alignment=B -mshort-branches -mno-short-branches -ffit-loops -ffit-loops=16 \
    -ffit-loops=256 --fill=trap --fill=00010203 --preset=fit --preset=fit --preset=gcc \
    --preset=speed -felide-moves --preset=size -O0 -Os -gcoff -mbranches-within-32B-boundaries --preset=ryujit \
    -freorder-blocks -freorder-blocks -fshuffle-blocks=B -fshuffle-blocks=B -fno-reorder-blocks \
    -malign-branch=jcc+ret+indirect";

fn flag(data: &mut Unstructured) -> Result<String> {
    let template = *data.choose(&FLAGS.split_whitespace().collect::<Vec<_>>())?;
    let (name, values) = template.split_at(template.find('=').unwrap_or(template.len()));
    let fill = |letter| {
        Ok(match letter {
            'N' => data.int_in_range(2..=6)?.to_string(),
            'B' => data.int_in_range(1..=200)?.to_string(),
            other => other.to_string(),
        })
    };
    Ok(name.to_owned() + &values.chars().map(fill).collect::<Result<String>>()?)
}

/// Some flags that are valid for `arch`.
pub(crate) fn valid(data: &mut Unstructured, arch: Arch) -> Result<String> {
    let mut flags =
        (0..data.int_in_range(0..=4)?).map(|_| flag(data)).collect::<Result<Vec<_>>>()?;
    flags.retain(|flag| arch != Arch::Alpha || flag != "--preset=ryujit");
    Ok(flags.join(" "))
}

/// Any text is parsed and resolved, or refused with a message.
pub fn flags(data: &[u8]) {
    let mut data = Unstructured::new(data);
    let mut text = valid(&mut data, Arch::X86_64).unwrap_or_default();
    // Most noise goes into a value, where the parsing is.
    let cut = if data.ratio(3, 4).unwrap_or(false) { text.rfind('=') } else { None };
    text.truncate(cut.map_or(text.len(), |at| at + 1));
    let noise = |&byte: &u8| {
        if byte < 160 { b"0123456789:-x= f"[usize::from(byte % 16)] } else { byte - 128 }
    };
    text.extend(data.take_rest().iter().map(noise).map(char::from));
    for arch in ARCHES {
        let rules = text
            .parse::<Policy>()
            .and_then(|policy| policy.resolve(arch, OptLevel::Speed)?.hosted_by(Host::WASMTIME));
        assert!(rules.err().is_none_or(|error| !error.to_string().is_empty()));
    }
}
