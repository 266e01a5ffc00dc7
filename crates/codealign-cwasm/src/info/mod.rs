//! Finds the functions in `.wasmtime.info`, and points that section at their new places.
//!
//! The section is postcard, which has no framing, and most of it describes the Wasm in types that change with
//! each release. So the parts that name code are searched for. A module's author chooses many of the other
//! bytes, and could plant a likeness there. But the true part always passes the search too, so a search that
//! has exactly one result is right, and any other is refused.

mod cursor;
mod names;
mod scattered;
mod table;

use crate::Error;
use crate::release::InfoLayout;
use codealign_core::names::WasmSymbol;
pub(crate) use names::shortened;
use std::ops::Range;

/// A function of the Wasm, or one of Wasmtime's trampolines.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Function {
    /// Its symbol, with its name whole. A file with no symbols gets those that Wasmtime would have written,
    /// as far as its tables tell.
    pub symbol: String,
    /// Where it lies in the text.
    pub range: Range<u32>,
    pub(crate) definition: Option<Definition>,
}

/// Where the Wasm defines a function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Definition {
    /// The index of its core module, and its index among that module's own functions.
    pub module: usize,
    pub index: usize,
    /// The offset of its body in the Wasm.
    pub body: u32,
}

#[derive(Debug)]
pub(crate) struct Symbol<'a> {
    pub name: &'a str,
    pub range: Range<u32>,
}

/// What the search has to go by.
pub(crate) struct Source<'a, 'b> {
    pub section: &'a [u8],
    pub layout: InfoLayout,
    pub is_component: bool,
    pub text: &'a [u8],
    pub page: u32,
    /// Whether the gaps between functions may hold something other than zeros.
    pub has_fill: bool,
    pub symbols: &'b [Symbol<'a>],
    /// The names from the Wasm's name sections, with nothing between them.
    pub names: &'a [u8],
}

/// A start and a length in the section.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Mention {
    bytes: Range<usize>,
    subject: Subject,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Subject {
    Function(usize),
    /// An index with no code, after so many functions. It starts where the last of those ends.
    Absent {
        after: usize,
    },
}

#[derive(Debug)]
pub(crate) struct Info<'a> {
    section: &'a [u8],
    pub functions: Vec<Function>,
    /// In order.
    mentions: Vec<Mention>,
}

impl<'a> Info<'a> {
    pub fn read(source: &Source<'a, '_>) -> Result<Self, Error> {
        let (mut functions, mentions) = match source.layout {
            _ if source.text.is_empty() => Default::default(),
            InfoLayout::Scattered => scattered::find(source)?,
            InfoLayout::Table { kind_bits } => table::find(source, kind_bits)?,
        };
        names::complete(source, &mut functions);
        Ok(Self { section: source.section, functions, mentions })
    }

    /// The section for a text in which the functions lie at `ranges`.
    pub fn write(&self, ranges: &[Range<u32>]) -> Vec<u8> {
        let mut section = Vec::with_capacity(self.section.len() + self.mentions.len());
        let mut copied = 0;
        for Mention { bytes, subject } in &self.mentions {
            let start_and_len = match *subject {
                Subject::Function(index) => (ranges[index].start, ranges[index].len() as u32),
                Subject::Absent { after } => (ranges[..after].last().map_or(0, |it| it.end), 0),
            };
            section.extend_from_slice(&self.section[copied..bytes.start]);
            section = postcard::to_extend(&start_and_len, section).expect("a vector grows");
            copied = bytes.end;
        }
        section.extend_from_slice(&self.section[copied..]);
        section
    }

    /// Whether the two say the same of everything but where the functions lie.
    pub fn differs_only_in_places(&self, other: &Self) -> bool {
        self.mentions.iter().map(|it| it.subject).eq(other.mentions.iter().map(|it| it.subject))
            && self.between_mentions().eq(other.between_mentions())
    }

    fn between_mentions(&self) -> impl Iterator<Item = &[u8]> {
        let starts = [0].into_iter().chain(self.mentions.iter().map(|it| it.bytes.end));
        let ends = self.mentions.iter().map(|it| it.bytes.start).chain([self.section.len()]);
        starts.zip(ends).map(|(start, end)| &self.section[start..end])
    }
}

impl Function {
    /// Its name in the Wasm, if it has one.
    pub(crate) fn name(&self) -> Option<&str> {
        WasmSymbol::parse(&self.symbol)?.name
    }

    /// That name as Wasmtime writes it in a symbol.
    pub(crate) fn short_name(&self) -> Option<String> {
        self.name().map(names::shortened)
    }
}

/// Whether only zeros lie between and after `functions`.
pub(crate) fn has_empty_gaps(text: &[u8], functions: &[Function]) -> bool {
    let starts = [0].into_iter().chain(functions.iter().map(|it| it.range.end as usize));
    let ends = functions.iter().map(|it| it.range.start as usize).chain([text.len()]);
    starts.zip(ends).all(|(start, end)| text[start..end].iter().all(|&byte| byte == 0))
}

fn not_found() -> Error {
    Error::damaged(".wasmtime.info does not list the functions that it has")
}

fn ambiguous() -> Error {
    Error::damaged(".wasmtime.info can be read in more than one way")
}
