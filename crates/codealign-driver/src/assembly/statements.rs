//! Cuts GNU assembly into labels and statements, and knows no more of it than that.

use codealign_core::Arch;
use std::ops::Range;

#[derive(Clone, Debug)]
pub(super) struct Statement<'a> {
    pub line: usize,
    /// Its bytes in the source, without comments around it.
    pub range: Range<usize>,
    /// The label, directive or mnemonic.
    pub head: &'a str,
    pub operands: &'a str,
    pub is_label: bool,
}

impl Statement<'_> {
    pub fn is(&self, directives: &[&str]) -> bool {
        !self.is_label && directives.iter().any(|it| it.eq_ignore_ascii_case(self.head))
    }

    pub fn operand(&self, index: usize) -> &str {
        self.operands.split(',').nth(index).unwrap_or_default().trim()
    }
}

/// `source` in ASCII, with a space for each byte of a comment. Offsets stay the same.
pub(super) fn without_comments(source: &[u8], arch: Arch) -> String {
    let mut text = Vec::with_capacity(source.len());
    let mut at = 0;
    let mut is_line_start = true;
    while at < source.len() {
        let rest = &source[at..];
        let end_of_line = || rest.iter().position(|&it| it == b'\n').unwrap_or(rest.len());
        let (len, is_comment) = match rest {
            [b'/', b'*', ..] => (
                rest.windows(2).skip(2).position(|it| it == b"*/").map_or(rest.len(), |it| it + 4),
                true,
            ),
            [b'/', b'/', ..] if arch == Arch::Aarch64 || is_line_start => (end_of_line(), true),
            [b'#', ..] if arch != Arch::Aarch64 || is_line_start => (end_of_line(), true),
            [b'"', ..] => {
                let mut is_escaped = true;
                let is_end = |&byte: &u8| {
                    let was_escaped = is_escaped;
                    is_escaped = !was_escaped && byte == b'\\';
                    !was_escaped && byte == b'"'
                };
                (rest.iter().position(is_end).map_or(rest.len(), |it| it + 1), false)
            }
            [b'\'', b'\\', _, ..] => (3, false),
            [b'\'', byte, ..] if *byte != b'\n' => (2, false),
            _ => (1, false),
        };
        text.extend(rest[..len].iter().map(|&byte| match byte {
            b'\n' => byte,
            _ if is_comment => b' ',
            // In quotes these separate nothing.
            b';' | b':' | b',' | b' ' if len > 1 => b'?',
            0x80.. => b'?',
            _ => byte,
        }));
        is_line_start = rest[0] == b'\n' || (is_line_start && rest[0].is_ascii_whitespace());
        at += len;
    }
    String::from_utf8(text).expect("it is ASCII")
}

/// The statements of what [`without_comments`] returned.
pub(super) fn statements(text: &str) -> Vec<Statement<'_>> {
    let mut all = Vec::new();
    for (line, mut rest) in (1..)
        .zip(text.split('\n'))
        .flat_map(|(line, text)| text.split(';').map(move |it| (line, it.trim())))
    {
        while !rest.is_empty() {
            let (head, tail) = rest.split_at(
                rest.find(|it: char| it == ':' || it.is_whitespace()).unwrap_or(rest.len()),
            );
            let after_label = tail.trim_start().strip_prefix(':');
            let start = rest.as_ptr().addr() - text.as_ptr().addr();
            let after = after_label.unwrap_or_default();
            let statement = Statement {
                line,
                range: start..start + rest.len() - after.len(),
                head,
                operands: if after_label.is_some() { "" } else { tail.trim() },
                is_label: after_label.is_some(),
            };
            all.push(statement);
            rest = after.trim_start();
        }
    }
    all
}
