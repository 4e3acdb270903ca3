//! Any text is refused, or gives a value within the limits that reads back the same when written plainly.

#![no_main]

use std::ffi::{CStr, CString};
use vector_ann_formats::{ANY_DIMENSIONS, MAX_DENSE_DIMENSIONS, MAX_NON_ZERO, Type, text};

fn sparse(text: &CStr) -> Option<(usize, Vec<u32>)> {
    let (mut dimensions, mut words) = (0, Vec::new());
    let room = &mut words;
    let outcome = text::sparse(text, ANY_DIMENSIONS, |found, count| {
        dimensions = found;
        room.resize(2 * count, 0);
        room
    });
    outcome.ok().map(|()| (dimensions, words))
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(text) = CString::new(bytes) else { return };
    for of in [Type::Vector, Type::Halfvec] {
        if let Ok(values) = text::dense(of, &text, ANY_DIMENSIONS) {
            assert!((1..=MAX_DENSE_DIMENSIONS).contains(&values.len()));
            assert!(values.iter().all(|value| of.holds(*value)));
            let plain = CString::new(format!("{values:?}")).unwrap();
            assert_eq!(text::dense(of, &plain, values.len() as i32).unwrap(), values);
        }
    }
    if let Some((dimensions, words)) = sparse(&text) {
        let (indices, values) = words.split_at(words.len() / 2);
        assert!(indices.len() <= MAX_NON_ZERO && indices.is_sorted_by(|a, b| a < b));
        let entry = |(index, bits): (&u32, &u32)| {
            let value = f32::from_bits(*bits);
            assert!((*index as usize) < dimensions && value.is_finite() && value != 0.0);
            format!("{}:{value:?}", index + 1)
        };
        let entries: Vec<_> = indices.iter().zip(values).map(entry).collect();
        let plain = CString::new(format!("{{{}}}/{dimensions}", entries.join(","))).unwrap();
        assert_eq!(sparse(&plain), Some((dimensions, words)));
    }
});
