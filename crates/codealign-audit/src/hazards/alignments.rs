//! Tells the functions that someone aligned on purpose from those that the compiler aligned alike.
//!
//! An object shows only an upper bound for each function: its offset's alignment, or its
//! section's. Most functions get the compiler's usual boundary, so a low quantile of the bounds
//! finds that. A function was singled out if its gap is longer than the usual boundary needs. One
//! that lies on its section's unusual alignment may have been, with a gap that was short by chance.

use super::Text;
use crate::extents::Stretch;
use codealign_core::Boundary;

/// What GCC gives every function, for an object with too few to tell by.
const GCC_DEFAULT: Boundary = Boundary::covering(16);

/// For each stretch of each text, the alignment that was asked of it in particular.
pub(super) fn asked(texts: &[Text]) -> Vec<Vec<Boundary>> {
    let usual = usual(texts);
    let of_text = |text: &Text| {
        let is_padded = |stretch: &Stretch| {
            stretch.gap >= usual.bytes() && stretch.gap < bound(text, stretch).bytes()
        };
        let of_piece = |stretch| {
            let may_be_the_cause = bound(text, stretch) == text.alignment && text.alignment > usual;
            if is_padded(stretch) || may_be_the_cause {
                bound(text, stretch)
            } else {
                Boundary::NONE
            }
        };
        text.stretches.iter().map(of_piece).collect()
    };
    texts.iter().map(of_text).collect()
}

fn bound(text: &Text, stretch: &Stretch) -> Boundary {
    Boundary::of_address(stretch.range().start.into()).min(text.alignment)
}

fn usual(texts: &[Text]) -> Boundary {
    // GCC does not align cold functions.
    let warm = texts.iter().filter(|text| !text.name.starts_with(".text.unlikely"));
    let mut bounds: Vec<_> = warm
        .flat_map(|text| {
            // The first of several has whatever alignment another gave the section.
            let telling = text.stretches.iter().skip(usize::from(text.stretches.len() > 1));
            telling.filter(|stretch| stretch.is_function).map(|stretch| bound(text, stretch))
        })
        .collect();
    bounds.sort_unstable();
    match bounds[..] {
        [] => GCC_DEFAULT,
        [only] => only.min(GCC_DEFAULT),
        _ => bounds[(bounds.len() - 1) / 4],
    }
}
