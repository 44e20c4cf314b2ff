//! Finds the name that a misspelt one stands for.

/// Anything shorter is part of too many names by chance.
const SHORTEST_PART: usize = 3;

/// A remark to put after `given` in an error; empty if no name is close. `quote` is that of the rest of the error.
pub fn did_you_mean<'a>(given: &str, names: impl Iterator<Item = &'a str>, quote: char) -> String {
    let given = given.to_lowercase();
    let distance_if_close = |name: &str| {
        let name = name.to_lowercase();
        let (short, long) = if given.len() < name.len() { (&given, &name) } else { (&name, &given) };
        let distance = strsim::osa_distance(short, long);
        let is_part = short.len() >= SHORTEST_PART && long.contains(short);
        (is_part || 3 * distance <= long.chars().count()).then_some(distance)
    };
    let nearest = names.filter_map(|name| Some((distance_if_close(name)?, name))).min();
    nearest.map(|(_, name)| format!(" (did you mean {quote}{name}{quote}?)")).unwrap_or_default()
}
