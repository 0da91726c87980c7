//! Reads what shaders report in the flag's buffer: the first fault, and the lines of `kg.debug_print`.

use crate::manifest::{Fault, Record};
use anyhow::{Context, Result, bail};

/// A base of this or more asks the shaders for records, and promises them `FLAG_WORDS` of room.
pub const DETAILED: u32 = 1 << 30;
pub const FLAG_WORDS: usize = FIRST_PRINT + MOST_PRINTS * RECORD_WORDS;
const MOST_PRINTS: usize = 1024;
const RECORD_WORDS: usize = 32;
const PRINT_COUNT: usize = 1;
const FIRST_FAULT: usize = 2;
const FIRST_PRINT: usize = FIRST_FAULT + RECORD_WORDS;

/// Writes the printed lines to the standard error, and then fails if the flag is raised.
pub fn report(faults: &[Fault], content: &[u8]) -> Result<()> {
    let words: Vec<u32> = content.chunks_exact(4).map(|b| u32::from_le_bytes([b[0], b[1], b[2], b[3]])).collect();
    let fault_of = |code: u32| faults.get(code.wrapping_sub(DETAILED) as usize).context("the flag has an unknown code");
    let (count, mut lines) = (words[PRINT_COUNT] as usize, Vec::new());
    for entry in words[FIRST_PRINT..].chunks(RECORD_WORDS).take(count) {
        let record = fault_of(entry[0])?.record.as_ref().context("a print has no record")?;
        lines.push((entry[0], read(record, entry)?));
    }
    lines.sort();
    for (_, Entry { place, text, .. }) in lines {
        eprintln!("{}", if place.is_empty() { text } else { format!("[{place}] {text}") });
    }
    if count > MOST_PRINTS {
        eprintln!("... and {} more", count - MOST_PRINTS);
    }
    if words[0] == 0 {
        return Ok(());
    }
    // The shaders of an old bundle keep no record.
    let entry = &words[FIRST_FAULT..FIRST_PRINT];
    let fault = fault_of(if entry[0] == 0 { words[0] } else { entry[0] })?;
    let Some(record) = fault.record.as_ref().filter(|_| entry[0] != 0) else { bail!("{}", fault.message) };
    let Entry { place, text, .. } = read(record, entry)?;
    bail!("{}", if place.is_empty() { text } else { format!("{text}, at {place}") })
}

/// What one record says. Entries sort by their positions.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Entry {
    position: Vec<i32>,
    place: String,
    text: String,
}

fn read(record: &Record, entry: &[u32]) -> Result<Entry> {
    let mut words = entry[1..].iter();
    let mut next = || words.next().copied().context("a record has too many values");
    let mut values = Vec::new();
    for dtype in &record.types {
        let word = next()?;
        values.push(match dtype.as_str() {
            "f32" => format!("{:?}", f32::from_bits(word)),
            "i32" => (word as i32).to_string(),
            "i64" => (i64::from(next()? as i32) << 32 | i64::from(word)).to_string(),
            "bool" => String::from(if word == 0 { "False" } else { "True" }),
            _ => word.to_string(),
        });
    }
    let position: Vec<i32> = record.axes.iter().map(|_| Ok(next()? as i32)).collect::<Result<_>>()?;
    let places: Vec<_> = record.axes.iter().zip(&position).map(|(axis, index)| format!("{axis}={index}")).collect();
    Ok(Entry { position, place: places.join(", "), text: fill(&record.template, &values)? })
}

/// Puts values into the fields of a template, such as `{0}` and `{1:.2f}`. Their formats are left out.
fn fill(template: &str, values: &[String]) -> Result<String> {
    let (mut text, mut rest) = (String::new(), template);
    while let Some((plain, after)) = rest.split_once('{') {
        text += &plain.replace("}}", "}");
        if let Some(after) = after.strip_prefix('{') {
            (text, rest) = (text + "{", after);
            continue;
        }
        let (field, after) = after.split_once('}').context("a template has an open brace")?;
        let number: usize = field.split([':', '!']).next().unwrap_or(field).parse()?;
        (text, rest) = (text + values.get(number).context("a template has too many fields")?, after);
    }
    Ok(text + &rest.replace("}}", "}"))
}
