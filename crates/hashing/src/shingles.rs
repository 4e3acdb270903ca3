//! The overlapping pieces of a text, with repeats. A text shorter than a piece is one piece, unless empty.

use std::iter::once;

/// Each run of `n` code points; `n` is at least 1.
pub fn of_characters(text: &str, n: usize) -> impl Iterator<Item = &str> {
    let starts = text.char_indices().map(|(at, _)| at);
    let ends = starts.clone().skip(n).chain(once(text.len()));
    starts.zip(ends).map(|(start, end)| &text[start..end])
}

/// Each run of `n` words of a text that is [`single_spaced`]; `n` is at least 1.
pub fn of_words(text: &str, n: usize) -> impl Iterator<Item = &str> {
    let spaces = text.bytes().enumerate().filter(|(_, byte)| *byte == b' ').map(|(at, _)| at);
    let starts = once(0).chain(spaces.clone().map(|at| at + 1));
    let ends = spaces.skip(n - 1).chain(once(text.len()));
    starts.zip(ends).map(|(start, end)| &text[start..end]).filter(|shingle| !shingle.is_empty())
}

/// Appends the words of `text`, which takes no more room than `text` does.
pub fn single_spaced(text: &str, spaced: &mut String) {
    spaced.extend(text.split_whitespace().flat_map(|word| [" ", word]).skip(1));
}

#[cfg(test)]
mod tests {
    /// Stored signatures would change if a later Unicode added one.
    #[test]
    fn the_characters_between_words_never_change() {
        let spaces = (char::MIN..=char::MAX).filter(|character| character.is_whitespace());
        let singles = "\t\n\x0b\x0c\r \u{85}\u{a0}\u{1680}".chars().chain('\u{2000}'..='\u{200a}');
        assert!(spaces.eq(singles.chain("\u{2028}\u{2029}\u{202f}\u{205f}\u{3000}".chars())));
    }
}
