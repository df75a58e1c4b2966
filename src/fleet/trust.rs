//! SSH signatures on records.

use super::files;
use super::record::{Record, Signed, encode};
use anyhow::{Context, Result, ensure};
use ssh_key::{Algorithm, AuthorizedKeys, HashAlg, LineEnding, PrivateKey, PublicKey, SshSig};
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

/// Keeps a signature that was made for anything else, such as a commit, from passing for one of ours.
const NAMESPACE: &str = "hotfix";

pub fn sign(record: &Record, key: Option<&Path>) -> Result<Signed> {
    let text = encode(record);
    let signature = key.map(|key| signature(&text, key).with_context(|| format!("cannot sign with {}", key.display())));
    Ok(Signed { signature: signature.transpose()?, text })
}

fn signature(text: &str, key: &Path) -> Result<String> {
    if let Ok(key) = PrivateKey::from_openssh(std::fs::read(key)?)
        && !key.is_encrypted()
        && key.algorithm() == Algorithm::Ed25519
    {
        return Ok(key.sign(NAMESPACE, HashAlg::Sha512, text.as_bytes())?.to_pem(LineEnding::LF)?);
    }
    // OpenSSH knows how to ask for a passphrase, an agent or a security key.
    let mut command = Command::new("ssh-keygen");
    command.args(["-q", "-Y", "sign", "-n", NAMESPACE, "-f"]).arg(key).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = command.spawn().context("such a key needs ssh-keygen, which cannot be run")?;
    let sent = child.stdin.take().expect("it is piped").write_all(text.as_bytes());
    let output = child.wait_with_output()?;
    ensure!(output.status.success(), "ssh-keygen failed");
    sent?;
    Ok(String::from_utf8(output.stdout)?)
}

/// Whether `signed` bears the signature of the private or public key in this file.
pub fn is_by(signed: &Signed, key: Option<&Path>) -> bool {
    let Some(path) = key else { return true };
    let key = PrivateKey::read_openssh_file(path).map(PublicKey::from).or_else(|_| PublicKey::read_openssh_file(path));
    key.is_ok_and(|key| Trust::Keys(vec![key]).verify(signed).is_ok())
}

/// Whose records a daemon obeys.
pub enum Trust {
    /// Anyone's who can write the store.
    Store,
    Keys(Vec<PublicKey>),
}

impl Trust {
    /// Reads public keys, one a line, as in `authorized_keys`.
    pub fn read(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else { return Ok(Self::Store) };
        let entries = AuthorizedKeys::read_file(files::protected(path)?)
            .with_context(|| format!("{} is not a list of SSH public keys, one a line", path.display()))?;
        ensure!(!entries.is_empty(), "{} holds no key", path.display());
        // To ignore an option such as `from=` would trust a key further than its line says.
        ensure!(entries.iter().all(|entry| entry.config_opts().is_empty()), "{} gives a key options", path.display());
        Ok(Self::Keys(entries.iter().map(|entry| entry.public_key().clone()).collect()))
    }

    /// Returns the comment and fingerprint of the key that signed, if signatures are required.
    pub fn verify(&self, signed: &Signed) -> Result<Option<String>> {
        let Self::Keys(keys) = self else { return Ok(None) };
        let pem = signed.signature.as_ref().context("it is not signed; give --key")?;
        let signature = SshSig::from_pem(pem).ok().context("its signature is damaged")?;
        let fingerprint = signature.public_key().fingerprint(HashAlg::Sha256);
        let key = keys.iter().find(|key| key.key_data() == signature.public_key());
        let key = key.with_context(|| format!("its key, {fingerprint}, is not trusted"))?;
        let verified = key.verify(NAMESPACE, signed.text.as_bytes(), &signature);
        verified.ok().context("it was altered after it was signed")?;
        Ok(Some(format!("{} {fingerprint}", key.comment()).trim().into()))
    }
}
