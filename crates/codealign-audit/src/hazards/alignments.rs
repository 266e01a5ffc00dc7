//! Tells the functions that someone aligned on purpose from those that the compiler aligned alike.
//!
//! An object shows only an upper bound for each function: its offset's alignment, or its
//! section's. Most functions get the compiler's usual boundary, so a low quantile of the bounds
//! finds that. A function was singled out if its gap is longer than the usual boundary needs. One
//! that lies on its section's unusual alignment may have been, with a gap that was short by chance.

use super::Text;
use crate::extents::Piece;
use codealign_core::Boundary;

/// What GCC gives every function, for an object with too few to tell by.
const GCC_DEFAULT: Boundary = Boundary::covering(16);

/// For each piece of each text, the alignment that was asked of it in particular.
pub(super) fn asked(texts: &[Text]) -> Vec<Vec<Boundary>> {
    let usual = usual(texts);
    let of_text = |text: &Text| {
        let is_padded =
            |piece: &Piece| piece.gap >= usual.bytes() && piece.gap < bound(text, piece).bytes();
        let of_piece = |piece| {
            let may_be_the_cause = bound(text, piece) == text.alignment && text.alignment > usual;
            if is_padded(piece) || may_be_the_cause { bound(text, piece) } else { Boundary::NONE }
        };
        text.pieces.iter().map(of_piece).collect()
    };
    texts.iter().map(of_text).collect()
}

fn bound(text: &Text, piece: &Piece) -> Boundary {
    Boundary::of_address(piece.range().start.into()).min(text.alignment)
}

fn usual(texts: &[Text]) -> Boundary {
    // GCC does not align cold functions.
    let warm = texts.iter().filter(|text| !text.name.starts_with(".text.unlikely"));
    let mut bounds: Vec<_> = warm
        .flat_map(|text| {
            // The first of several has whatever alignment another gave the section.
            let telling = text.pieces.iter().skip(usize::from(text.pieces.len() > 1));
            telling.filter(|piece| piece.is_function).map(|piece| bound(text, piece))
        })
        .collect();
    bounds.sort_unstable();
    match bounds[..] {
        [] => GCC_DEFAULT,
        [only] => only.min(GCC_DEFAULT),
        _ => bounds[(bounds.len() - 1) / 4],
    }
}
