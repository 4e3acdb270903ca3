//! `../job.py` describes the input and the output.

use pgvector::Vector;
use postgres::binary_copy::BinaryCopyInWriter;
use postgres::types::Type;
use postgres::{Config, NoTls};
use std::env::var;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [rows, queries]: [Vec<Vec<f32>>; 2] = serde_json::from_reader(std::io::stdin())?;
    let (host, user, database) = (var("PGHOST")?, var("PGUSER")?, var("PGDATABASE")?);
    let mut db = Config::new().host(&host).user(&user).dbname(&database).connect(NoTls)?;
    db.batch_execute(&format!(
        "CREATE EXTENSION IF NOT EXISTS vector;
        CREATE TABLE items (id int, category int, embedding vector({}))",
        rows[0].len()
    ))?;

    let vector = db.prepare("SELECT $1::vector")?.params()[0].clone();
    let sink = db.copy_in("COPY items FROM STDIN WITH (FORMAT BINARY)")?;
    let mut copy = BinaryCopyInWriter::new(sink, &[Type::INT4, Type::INT4, vector]);
    for (n, row) in (0i32..).zip(&rows) {
        copy.write(&[&n, &(n % 4), &Vector::from(row.clone())])?;
    }
    copy.finish()?;
    db.batch_execute("CREATE INDEX ON items USING ivfflat (embedding vector_l2_ops) WITH (lists = 20)")?;

    let search = db.prepare("SELECT * FROM items WHERE category = $1 ORDER BY embedding <-> $2 LIMIT 10")?;
    let mut found = Vec::new();
    for query in queries {
        let nearest = db.query(&search, &[&1, &Vector::from(query)])?;
        let ids: Vec<i32> = nearest.iter().map(|item| item.get("id")).collect();
        assert_eq!(nearest[0].get::<_, Vector>("embedding").as_slice(), rows[ids[0] as usize]);
        found.push(ids);
    }
    println!("{found:?}");
    Ok(())
}
