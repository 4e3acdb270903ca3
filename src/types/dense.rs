//! `vector` and `halfvec`.

sql_functions! {
    in vector:

    fn dims(elements: &[f32]) -> i32 {
        elements.len() as i32
    }
}
