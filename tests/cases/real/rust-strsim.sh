# The strsim crate, 0.10.0 to 0.11.0, which mends Jaro and Jaro-Winkler and rewrites Damerau-Levenshtein with new
# types. Every measure is taken of every pair of words. In version 2 the crate's version number changes too.
#: ask measure => measured
#: shell cmp answers answers.0
#: attach 1
#: ask measure => measured
#: shell cmp answers answers.1
#: detach
#: attach 2
#: ask measure => measured
#: shell cmp answers answers.1
#: ask count => 4
#: detach
#: ask measure => measured
#: shell cmp answers answers.0
rust_driver strsim 0.10.0 0.11.0 '
    use strsim::*;
    let words = ",a,ab,ba,martha,marhta,dixon,dicksonx,cheeseburger,cheese fries,a jke,jane a k,öঙ香,香öঙ".split(",");
    let mut answers = String::new();
    for (a, b) in words.clone().flat_map(|a| words.clone().map(move |b| (a, b))) {
        let edits = [levenshtein(a, b), osa_distance(a, b), damerau_levenshtein(a, b)];
        let scores = [jaro(a, b), jaro_winkler(a, b), sorensen_dice(a, b), normalized_damerau_levenshtein(a, b)];
        answers += &format!("{a} {b} {edits:?} {scores:?} {:?}\n", hamming(a, b));
    }
    std::fs::write("answers", answers).unwrap();
    "measured".into()'
record_answers measure
