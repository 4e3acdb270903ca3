//! Any message is refused, or gives a value within the limits whose bytes are just those that were taken.

#![no_main]

use vector_ann_formats::{ANY_DIMENSIONS, MAX_DENSE_DIMENSIONS, MAX_NON_ZERO, Type, binary};
use zerocopy::IntoBytes;

fn dense(of: Type, width: usize, bytes: &[u8]) {
    let (mut rest, mut len, mut words) = (bytes, 0, Vec::<u32>::new());
    let room = &mut words;
    let outcome = binary::dense(of, &mut rest, ANY_DIMENSIONS, |found| {
        len = found;
        room.resize(len, 0);
        &mut room.as_mut_bytes()[..len * width]
    });
    if outcome.is_ok() {
        assert!((1..=MAX_DENSE_DIMENSIONS).contains(&len));
        let mut sent = [(len as u16).to_be_bytes(), [0; 2]].concat();
        for element in words.as_bytes()[..len * width].chunks(width) {
            assert!(match *element {
                [_, high] => high & 0x7c != 0x7c,
                _ => f32::from_le_bytes(element.try_into().unwrap()).is_finite(),
            });
            sent.extend(element.iter().rev());
        }
        assert_eq!([&sent, rest].concat(), bytes);
    }
}

fn sparse(bytes: &[u8]) {
    let (mut rest, mut dimensions, mut words) = (bytes, 0, Vec::new());
    let room = &mut words;
    let outcome = binary::sparse(&mut rest, ANY_DIMENSIONS, |found, count| {
        dimensions = found as u32;
        room.resize(2 * count, 0);
        room
    });
    if outcome.is_ok() {
        let (indices, values) = words.split_at(words.len() / 2);
        assert!(indices.len() <= MAX_NON_ZERO && indices.is_sorted_by(|a, b| a < b));
        assert!(indices.iter().all(|index| *index < dimensions));
        assert!(
            values.iter().map(|bits| f32::from_bits(*bits)).all(|value| value.is_finite() && value != 0.0)
        );
        let head = [dimensions, indices.len() as u32, 0];
        let sent: Vec<_> = head.iter().chain(&words).flat_map(|word| word.to_be_bytes()).collect();
        assert_eq!([&sent, rest].concat(), bytes);
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    dense(Type::Vector, 4, bytes);
    dense(Type::Halfvec, 2, bytes);
    sparse(bytes);
});
