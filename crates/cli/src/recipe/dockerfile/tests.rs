use std::fs;
use std::io::Write;

use serde_json::{Value, json};

use super::*;

fn read(dockerfile: &str, files: &[(&str, &str)]) -> Result<Recipe> {
    let files: Vec<_> = files.iter().map(|(name, text)| (*name, text.as_bytes())).collect();
    read_on(json!({}), dockerfile, &files)
}

/// `base` is the configuration of what FROM names, whose name becomes the variable `FROM`.
fn read_on(base: Value, dockerfile: &str, files: &[(&str, &[u8])]) -> Result<Recipe> {
    let folder = tempfile::tempdir().unwrap();
    for (name, contents) in [("Dockerfile", dockerfile.as_bytes())].iter().chain(files) {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }
    let file = folder.path().join("Dockerfile");
    let given = [("GIVEN", "a$b"), ("Http_Proxy", "http://proxy.test")]
        .map(|(name, value)| (name.into(), value.into()));
    from_dockerfile(&Context::at(folder.path(), &file)?, &file, &given, &mut |name| {
        let mut config: ImageConfig = serde_json::from_value(base.clone())?;
        config.env.get_or_insert_default().push(format!("FROM={name}"));
        Ok(config)
    })
}

fn steps(recipe: &Recipe) -> Vec<String> {
    recipe
        .steps
        .iter()
        .map(|step| format!("{} {}", step.r#type, step.args.as_ref().unwrap().join("|")))
        .collect()
}

const CLEAN: &str = r#"# syntax=docker/dockerfile:1
ARG TAG=3
from --platform=$BUILDPLATFORM alpine:${TAG} as only

arg TAG
ARG GIVEN=unused UNSET
Env A="x y" B='$A' \
    # a comment
    C=$A\ z
ENV OLD two words
run echo one \
  # a comment

  && echo "two"
SHELL ["/bin/bash", "-c"]
RUN <<END
echo three
END
RUN ["echo", "$A"]
COPY --chown=1:2 --chmod=600 file$TAG $FROM "/to"
EXPOSE 80
HEALTHCHECK --interval=5s CMD test -e /up
ENTRYPOINT ["serve", "a b"]
CMD ["--fast"]
"#;

#[test]
fn a_dockerfile_is_read_however_it_was_saved() {
    let crlf = CLEAN.replace('\n', "\r\n");
    for text in [
        CLEAN,
        &crlf,
        &format!("\u{feff}{crlf}"),
        CLEAN.trim_end(),
        &CLEAN.replace("\\\n", "\\ \t\n"),
    ] {
        let recipe = read(text, &[("file3", ""), ("alpine:3", "")]).unwrap();
        let expected = [
            "ARG TAG|3",
            r"ARG GIVEN|a\$b",
            r"ENV A|x y|B|\$A|C|$A z",
            "ENV OLD|two words",
            r#"EXEC /bin/sh|-c|echo one   && echo "two""#,
            "EXEC /bin/bash|-c|echo three\n",
            "EXEC echo|$A",
            "COPY file3|/to/|1:2|600",
            "COPY alpine:3|/to/|1:2|600",
        ];
        assert_eq!(steps(&recipe), expected);
        assert_eq!(recipe.steps[2].label.as_deref().unwrap(), "line 7: ENV A B C");
        assert_eq!(
            [recipe.start.unwrap(), recipe.ready.unwrap()],
            ["serve 'a b' --fast", "/bin/bash -c 'test -e /up'"]
        );
    }
}

#[test]
fn what_is_not_supported_is_refused_with_its_line() {
    for (line, cause) in [
        ("FROM other", "a second FROM"),
        ("ONBUILD RUN x", "ONBUILD"),
        ("FROBNICATE x", "unknown instruction"),
        ("COPY --from=builder a b", "--from"),
        ("RUN --mount=type=secret,id=a x", "--mount"),
        ("ADD https://example.test/a /", "a URL"),
        ("COPY absent /", "absent"),
        ("COPY ../outside /", "outside"),
        ("ENV A=\"open", "quote"),
        ("ENV A=${B%x}", "${B%x}"),
    ] {
        let error =
            format!("{:#}", read(&format!("FROM base\r\n\r\n{line}\r\n"), &[]).err().unwrap());
        assert!(error.contains("Dockerfile, line 3") && error.contains(cause), "{error}");
    }
}

#[test]
fn ignored_files_are_left_out_and_only_contents_decide_the_hash() {
    let ignore = (
        ".dockerignore",
        "\u{feff}# a comment\r\n\r\n/build/ \r\n**/*.log\r\n!build/keep\r\nDocker*\r\n.docker*\r\n",
    );
    let copied = |source: &str, text| {
        let files = [
            ignore,
            ("a.py", text),
            ("build/keep", ""),
            ("build/x", ""),
            ("src/b.py", ""),
            ("src/c.log", ""),
        ];
        let upload =
            read(&format!("FROM base\nCOPY {source} /"), &files).unwrap().uploads.remove(0);
        let mut archive = tar::Archive::new(upload.file);
        let names =
            archive.entries().unwrap().map(|it| it.unwrap().path().unwrap().display().to_string());
        (names.collect::<Vec<_>>().join(" "), upload.hash)
    };
    assert_eq!(copied(".", "").0, "a.py build/keep src src/b.py");
    assert_eq!([copied("*.py", "").0, copied("./s?c/", "").0], ["a.py", "src src/b.py"]);
    assert_eq!(copied(".", "").1, copied(".", "").1);
    assert_ne!(copied(".", "").1, copied(".", "changed").1);
}

#[test]
fn a_source_sees_the_variables_that_it_inherits() {
    let files = [("app/main", &b""[..]), (".env", b"")];
    let recipe = read_on(json!({"Env": ["DIR=app"]}), "FROM image\nCOPY ${DIR}/ /srv", &files);
    assert_eq!(steps(&recipe.unwrap()), ["COPY app/|/srv||"]);
}

#[test]
fn the_entrypoint_and_the_shell_are_inherited() {
    let base = json!({"Entrypoint": ["set-up"], "Shell": ["bash", "-c"]});
    for (base, lines, start) in [
        (&base, "", None),
        (&base, r#"CMD ["serve"]"#, Some("set-up serve")),
        (&base, "CMD serve it", Some("set-up bash -c 'serve it'")),
        (&base, "CMD serve\nSHELL [\"zsh\"]", Some("set-up bash -c serve")),
        (&base, "CMD [\"serve\"]\nENTRYPOINT [\"own\"]", Some("own serve")),
        (&base, "ENTRYPOINT own", Some("bash -c own")),
        (&base, "ENTRYPOINT []\nCMD /sbin/init", Some("/sbin/init")),
        (&base, "entrypoint [ ]\nCMD []", Some("")),
        (&base, "ENTRYPOINT [\"\"]\nCMD [\"serve\"]", Some("serve")),
        (&base, "CMD []", Some("set-up")),
        (&json!({"Entrypoint": null}), "CMD serve it", Some("serve it")),
    ] {
        let recipe = read_on(base.clone(), &format!("FROM image\n{lines}"), &[]).unwrap();
        assert_eq!(recipe.start.as_deref(), start, "{lines}");
    }
    let recipe = read_on(base, "FROM image\nRUN a\nSHELL [\"zsh\"]", &[]).unwrap();
    assert_eq!(steps(&recipe), ["EXEC bash|-c|a"]);
    assert_eq!(json!(recipe.instructions), json!({"Entrypoint": ["set-up"], "Shell": ["zsh"]}));
}

#[test]
fn an_images_triggers_come_first_and_are_not_passed_on() {
    let base = json!({"OnBuild": ["ENV NAME=file", "copy $NAME /srv/", "RUN a"]});
    let recipe = read_on(base, "FROM image\nRUN b", &[("file", b"")]).unwrap();
    let expected = ["ENV NAME|file", "COPY file|/srv/||", "EXEC /bin/sh|-c|a", "EXEC /bin/sh|-c|b"];
    assert_eq!(steps(&recipe), expected);
    assert_eq!(recipe.instructions, Some(Instructions::default()));
    for trigger in ["FROM other", "ONBUILD RUN a", "RUN a\nRUN b", "COPY --from=x a b"] {
        let error = read_on(json!({"OnBuild": [trigger]}), "FROM image", &[]).err().unwrap();
        assert!(format!("{error:#}").contains("line 1: in its image's ONBUILD"), "{error:#}");
    }
}

#[test]
fn add_unpacks_each_archive_that_it_matches_with_its_owner() {
    let mut archive = tar::Builder::new(Vec::new());
    let mut header = tar::Header::new_old();
    header.set_size(0);
    archive.append_data(&mut header, "inside", &b""[..]).unwrap();
    let plain = archive.into_inner().unwrap();
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(&plain).unwrap();
    let gzip = gzip.finish().unwrap();
    // A frame with a window of 2 KiB, whose one block is stored as it is.
    let block = (plain.len() << 3 | 1).to_le_bytes();
    let zstd = [&[0x28, 0xb5, 0x2f, 0xfd, 0, 8], &block[..3], &plain].concat();
    let files =
        [("a.tar", &plain[..]), ("b.tar.gz", &gzip), ("c.tar.txt", b"text"), ("d.tar.zst", &zstd)];
    for (line, expected) in [
        (
            "ADD --chown=app *.tar* /opt",
            &[
                "UNPACK /opt/|app",
                "UNPACK /opt/|app",
                "COPY c.tar.txt|/opt/|app|",
                "UNPACK /opt/|app",
            ][..],
        ),
        ("ADD a.tar /opt", &["UNPACK /opt"]),
        ("COPY *.tar* /opt", &["COPY *.tar*|/opt||"]),
        ("COPY *.txt /new-name", &["COPY c.tar.txt|/new-name||"]),
    ] {
        assert_eq!(
            steps(&read_on(json!({}), &format!("FROM base\n{line}"), &files).unwrap()),
            expected
        );
    }
}

#[test]
fn dockers_own_arguments_are_there() {
    let text = "FROM base AS Last\nARG BUILDOS BUILDARCH TARGETARCH TARGETSTAGE";
    let recipe = read(text, &[]).unwrap();
    let expected = [
        "ARG BUILDOS|linux",
        "ARG BUILDARCH|amd64",
        "ARG TARGETARCH|amd64",
        "ARG TARGETSTAGE|last",
    ];
    assert_eq!(steps(&recipe), expected);
    let proxy = "http://proxy.test";
    assert_eq!(json!(recipe.proxies), json!({"HTTP_PROXY": proxy, "http_proxy": proxy}));
}
