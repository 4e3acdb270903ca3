//! What only code inside the server can see. The SQL behaviour is tested from a client, in `tests/`.

#[pgrx::pg_schema]
#[allow(clippy::module_inception, reason = "pgrx looks for its tests in a schema of this name")]
mod tests {
    use crate::types::Kind;
    use crate::types::text::float_text;
    use pgrx::prelude::*;
    use pgrx::{AnyElement, direct_function_call};

    fn kind_of(type_name: &str) -> Option<Kind> {
        Kind::of(Spi::get_one(&format!("SELECT '{type_name}'::regtype::oid")).unwrap().unwrap())
    }

    /// Stores `value` in a table, where it may get a short header or be toasted, and reads it from there.
    fn stored(type_name: &str, value: &str) -> Vec<f32> {
        Spi::run(&format!(
            "CREATE TABLE stored (pad bool, v {type_name}); INSERT INTO stored SELECT true, {value}"
        ))
        .unwrap();
        let mut values = vec![9.0; 5];
        Spi::connect(|client| {
            let row = client.select("SELECT v FROM stored", None, &[]).unwrap().first();
            let datum = row.get_one::<AnyElement>().unwrap().unwrap().datum();
            // SAFETY: the column has this type.
            unsafe { kind_of(type_name).unwrap().read(datum, &mut values) };
        });
        Spi::run("DROP TABLE stored").unwrap();
        values
    }

    #[pg_test]
    fn kinds_follow_the_type_and_not_its_name() {
        Spi::run("CREATE DOMAIN embedding AS halfvec(3); CREATE SCHEMA other; CREATE TYPE other.vector AS (x real)").unwrap();
        assert_eq!(kind_of("vector"), Some(Kind::Vector));
        assert_eq!(kind_of("embedding"), Some(Kind::Halfvec));
        assert_eq!(kind_of("sparsevec"), Some(Kind::Sparsevec));
        assert_eq!(kind_of("bit"), Some(Kind::Bit));
        for other in ["other.vector", "vector[]", "real[]", "text"] {
            assert_eq!(kind_of(other), None);
        }
    }

    #[pg_test]
    fn every_kind_reads_from_every_form_of_storage() {
        for len in [1, 14, 30, 31, 300, 2000] {
            let expected: Vec<f32> = (1..=len).map(|n| (n % 7 - 3) as f32).collect();
            let array = format!("ARRAY(SELECT n % 7 - 3 FROM generate_series(1, {len}) n)");
            for type_name in ["vector", "halfvec", "sparsevec"] {
                assert_eq!(stored(type_name, &array), expected);
            }
            let signs: Vec<f32> = expected.iter().map(|value| f32::from(*value > 0.0)).collect();
            assert_eq!(stored("varbit", &format!("binary_quantize({array}::vector)")), signs);
        }
    }

    #[pg_test(error = "sparsevec cannot have more than 1048576 dimensions for this operation")]
    fn a_huge_sparse_vector_is_not_expanded() {
        stored("sparsevec", "'{1:1}/1000000000'");
    }

    #[pg_test]
    fn floats_are_written_as_postgresql_writes_them() {
        let edges = [1e-4f32, 1.0, 1e6].into_iter().flat_map(|edge| edge.to_bits() - 50..edge.to_bits() + 50);
        for value in
            (0..u32::MAX).step_by(40_009).chain(edges).map(f32::from_bits).filter(|value| value.is_finite())
        {
            // SAFETY: `float4out` takes a `real` and returns a `cstring`.
            let expected =
                unsafe { direct_function_call::<&std::ffi::CStr>(pg_sys::float4out, &[value.into_datum()]) };
            assert_eq!(float_text(value), expected.unwrap().to_str().unwrap());
        }
    }
}
