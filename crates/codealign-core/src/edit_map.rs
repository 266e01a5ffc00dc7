//! What eliding moves makes of a function, and where each of its instructions went.

use crate::check::Tagged;
use crate::code::Code;
use crate::offset_set::OffsetSet;
use crate::offsets::Side;

/// A function whose moves were elided, before it is laid out. All of it is a claim for the checker.
#[derive(Clone, Debug, Default)]
pub struct Elision {
    /// The edited code. It has the source's blocks, in the source's order.
    pub code: Code,
    /// Where each part of the source is in that.
    pub map: EditMap,
    /// The stack slots whose contents may differ from the source's, by their offsets from the stack pointer.
    pub slots: Vec<u32>,
    /// How far the stack pointer then is below the frame pointer.
    pub frame_size: u32,
}

/// The edited code that stands for one instruction of the source, or for one piece of its data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Image {
    /// Where that starts in the source.
    pub source: u32,
    /// Where control enters in order to run it. Moves from other blocks may lie between this and `start`.
    pub landing: u32,
    /// Where its own bytes start.
    pub start: u32,
    /// Where they end. An elided move has none.
    pub end: u32,
}

/// Maps source offsets to edited ones.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct EditMap {
    /// In order, and last an empty one for the function's end.
    images: Vec<Image>,
    /// Their source offsets.
    starts: OffsetSet,
}

impl EditMap {
    /// The map with these `images`, which are in order and end with one for the function's end.
    pub fn new(images: Vec<Image>) -> Self {
        let mut starts = OffsetSet::default();
        starts.reset(images.iter().map(|image| image.source).max().unwrap_or(0));
        images.iter().for_each(|image| starts.insert(image.source));
        starts.index();
        Self { images, starts }
    }

    /// All of them.
    pub fn images(&self) -> &[Image] {
        &self.images
    }

    /// The one that holds the source byte at `offset`, and those after it.
    #[inline]
    pub(crate) fn images_from(&self, offset: u32) -> &[Image] {
        let size = self.images.last().map_or(0, |last| last.source);
        &self.images[self.starts.rank(offset.min(size))..]
    }

    #[inline]
    pub(crate) fn image_of(&self, offset: u32) -> Image {
        self.images_from(offset)[0]
    }

    /// The edited offset for a source offset.
    #[inline]
    pub fn map(&self, offset: u32, side: Side) -> u32 {
        if side == Side::End {
            return offset.checked_sub(1).map_or(0, |byte| self.image_of(byte).end);
        }
        let image = self.image_of(offset);
        match offset - image.source {
            0 if side == Side::Start => image.start,
            0 => image.landing,
            within => image.start.saturating_add(within).min(image.end),
        }
    }

    /// The edited ranges for `ranges`. A move from another block goes with the instruction after it.
    pub(crate) fn map_ranges(&self, ranges: &[Tagged]) -> Vec<Tagged> {
        let images = ranges.iter().map(|&Tagged { start, end, tag }| Tagged {
            start: self.map(start, Side::Within),
            end: self.map(end, Side::Within),
            tag,
        });
        images.filter(|it| it.start < it.end).collect()
    }
}
