//! Tells the functions that someone aligned on purpose from those that the compiler aligned alike.
//!
//! An object shows only an upper bound for each function: its offset's alignment, or its
//! section's. Most functions get the compiler's usual boundary, so a low quantile of the bounds
//! finds that. A function was singled out if its gap is longer than the usual boundary needs, or
//! if its section's alignment has no other cause.

use super::Text;
use crate::extents::Piece;
use codealign_core::Boundary;
use codealign_core::target::{Role, alpha, word_at};

/// What GCC gives every function, for an object with too few to tell by.
const GCC_DEFAULT: Boundary = Boundary::covering(16);

/// For each piece of each text, the alignment that was asked of it in particular.
pub(super) fn asked(texts: &[Text]) -> Vec<Vec<Boundary>> {
    let usual = usual(texts);
    let of_text = |text: &Text| {
        let is_padded =
            |piece: &Piece| piece.gap >= usual.bytes() && piece.gap < bound(text, piece).bytes();
        let needs_all = |len: u32| Boundary::covering(len + 1) >= text.alignment;
        let is_for_a_block = text.pieces.iter().any(|piece| needs_all(longest_pad(text, piece)));
        let is_explained = is_for_a_block || text.pieces.iter().any(|piece| needs_all(piece.gap));
        let of_piece = |piece| {
            let may_be_the_cause = bound(text, piece) == text.alignment && text.alignment > usual;
            // The first function never shows a gap, whatever was asked of it.
            let is_first = piece.range().start == 0 && !is_for_a_block;
            let is_asked = is_padded(piece) || (may_be_the_cause && (!is_explained || is_first));
            if is_asked { bound(text, piece) } else { Boundary::NONE }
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

/// The longest run of NOPs inside a function that ends on its section's alignment.
fn longest_pad(text: &Text, piece: &Piece) -> u32 {
    let is_nop =
        |at| word_at(text.bytes, at).is_some_and(|word| alpha::decode(word).role == Role::Nop);
    let (range, step) = (piece.range(), text.alignment.bytes());
    let ends = ((range.start + 1).next_multiple_of(step)..range.end).step_by(step as usize);
    let run = |end: u32| {
        (end.saturating_sub(step).max(range.start)..end)
            .step_by(4)
            .rev()
            .take_while(|&at| is_nop(at))
            .count()
    };
    4 * ends.map(run).max().unwrap_or(0) as u32
}
