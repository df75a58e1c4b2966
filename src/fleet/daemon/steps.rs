//! From the patches that a process has to those that it should have, one step at a time. Pure logic.

/// A patch of the daemon's in a process.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Version<'a> {
    pub name: &'a str,
    pub digest: &'a str,
}

#[derive(Debug, PartialEq)]
pub enum Step<'a> {
    /// An index into the wanted patches.
    Attach(usize),
    Detach(&'a str),
}

/// Both lists are in order of precedence, so that a process that has been up for weeks ends as one that has just
/// started does. `held` also says of each patch whether its last change was finished.
pub fn next<'a>(wanted: &[Version<'a>], held: &[(Version<'a>, bool)]) -> Option<Step<'a>> {
    if let Some((unwanted, _)) = held.iter().rfind(|(held, _)| wanted.iter().all(|wanted| wanted.name != held.name)) {
        return Some(Step::Detach(unwanted.name));
    }
    // An interrupted update shows both versions. To attach the wanted one finishes or undoes it.
    let is_interrupted = |wanted: &Version| held.iter().any(|(held, finished)| held.name == wanted.name && !finished);
    if let Some(index) = wanted.iter().position(is_interrupted) {
        return Some(Step::Attach(index));
    }
    let mut above = held.iter();
    let index = wanted.iter().position(|wanted| !above.any(|held| *held == (*wanted, true)))?;
    // To attach the same content again would change nothing, so a patch that lies too low must come off first.
    let lies_too_low = held.contains(&(wanted[index], true));
    Some(if lies_too_low { Step::Detach(wanted[index].name) } else { Step::Attach(index) })
}

#[cfg(test)]
mod tests {
    use super::*;
    use fastrand::Rng;

    fn versions(rng: &mut Rng) -> Vec<Version<'static>> {
        let mut all = ["a", "b", "c", "d"].map(|name| Version { name, digest: rng.choice(["1", "2"]).unwrap() });
        rng.shuffle(&mut all);
        all[..rng.usize(..=4)].into()
    }

    #[test]
    fn any_process_ends_with_the_wanted_patches_in_their_order() {
        for seed in 0..2000 {
            let rng = &mut Rng::with_seed(seed);
            let wanted = versions(rng);
            let mut held: Vec<_> = versions(rng).into_iter().map(|version| (version, rng.u8(..4) > 0)).collect();
            for _ in 0..12 {
                match next(&wanted, &held) {
                    Some(Step::Detach(name)) => held.retain(|(held, _)| held.name != name),
                    Some(Step::Attach(index)) => match held.iter_mut().find(|(held, _)| *held == wanted[index]) {
                        Some((_, finished)) => *finished = true,
                        None => {
                            held.retain(|(held, _)| held.name != wanted[index].name);
                            held.push((wanted[index], true));
                        }
                    },
                    None => break,
                }
            }
            assert_eq!(held, wanted.iter().map(|&version| (version, true)).collect::<Vec<_>>(), "seed {seed}");
        }
    }

    #[test]
    fn a_new_version_replaces_the_old_with_no_gap() {
        let [old, new, other] = [("a", "1"), ("a", "2"), ("b", "1")].map(|(name, digest)| Version { name, digest });
        assert_eq!(next(&[other, new], &[(old, true), (other, true)]), Some(Step::Attach(1)));
        assert_eq!(next(&[old], &[(old, true), (new, false)]), Some(Step::Attach(0)));
    }
}
