use forkyard_encryption::{Keys, Placeholder, Purpose};
use forkyard_model::{Sealed, TeamName};

#[test]
fn a_secret_of_version_1_still_opens_by_its_name() {
    let keys = Keys::parse(&"07".repeat(32)).unwrap();
    let team = TeamName::default();
    let place = Purpose::Secret(Placeholder::named(&"token".parse().unwrap()).reference());
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/v1.sealed");
    let fixture = Sealed(hex::decode(std::fs::read_to_string(path).unwrap().trim()).unwrap());
    let now = hex::encode(keys.seal(&team, place, "hush").unwrap().0);
    assert_eq!(keys.open(&team, place, &fixture).ok().as_deref(), Some("hush"), "it is now {now}");
}
