use super::*;

fn read(text: &str) -> Result<Value, String> {
    let mut manifest = Manifest::parse(format!("kind: Thing\n{text}").as_bytes())?;
    Ok(manifest.objects()[0].at("v").clone())
}

#[test]
fn words_mean_what_they_mean_to_kubectl() {
    let words = "0644, 0o17, 0x1F, -0b11, 1_000, 089, 1e3, .5, 1.0, on, No, y, oN, ~, 1:30, 2001-02-03, 1.2.3, '0644', !!str 1";
    assert_eq!(
        read(&format!("v: [{words}]")).unwrap(),
        json!([
            420,
            15,
            31,
            -3,
            1000,
            89,
            1000,
            0.5,
            1,
            true,
            false,
            true,
            "oN",
            null,
            "1:30",
            "2001-02-03",
            "1.2.3",
            "0644",
            "1"
        ])
    );
    assert_eq!(read("v: {on: 1, 010: 2}").unwrap(), json!({"true": 1, "8": 2}));
}

#[test]
fn anchors_and_merges_are_expanded() {
    let text = "a: &a {p: 1, q: 1}\nb: &b {q: 2, r: 2}\nv:\n  <<: [*a, *b]\n  r: 3\n  s: *a\n";
    assert_eq!(read(text).unwrap(), json!({"p": 1, "q": 1, "r": 3, "s": {"p": 1, "q": 1}}));
}

#[test]
fn a_mistake_names_its_line_in_the_whole_file() {
    assert!(read("v: 1\n---\nkind: B\nv: [1,\nw: }\n").unwrap_err().starts_with("line 6: "));
    assert!(read("v: {{ .Values.v }}").unwrap_err().contains("is this a template?"));
    assert!(read("---\n- 1\n").unwrap_err().contains("document 2 is not a Kubernetes object"));
}

#[test]
fn a_document_cannot_exhaust_the_memory_or_the_stack() {
    let level = |n: usize| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9));
    let bomb = format!("a0: &a0 lol\n{}", (1..30).map(level).collect::<String>());
    assert!(read(&bomb).unwrap_err().contains("aliases stand for too much"));
    assert!(read(&format!("v:\n  {}1", "- ".repeat(100_000))).is_err());
    assert!(read("v: &v [*v]").is_err());
}

#[test]
fn what_does_not_change_keeps_its_text_and_what_does_keeps_its_comments() {
    let mut manifest =
        Manifest::parse(b"# mine\r\nkind: A # one\r\n--- # next\r\n# licence\rkind: B\rmode: 0644\r\n")
            .unwrap();
    manifest.objects()[1].set("metadata.name", "on");
    assert_eq!(
        manifest.render(),
        "# mine\nkind: A # one\n---\n# next\n# licence\nkind: B\nmode: 420\nmetadata:\n  name: \"on\"\n"
    );
}

#[test]
fn comments_follow_their_keys_and_items_through_an_edit() {
    let text = "kind: A
env: # all
# the first
- name: a # its name
  value: 'no # comment'
- {name: b} # flow
gone: 1 # was here
run: | # a script
  # of the shell
  x # too
# of the last
words: [p, # one
  q]
# the end
";
    let mut manifest = Manifest::parse(text.as_bytes()).unwrap();
    manifest.objects()[0].edit_list("env", |entries| entries.insert(0, json!({"name": "new"})));
    manifest.objects()[0].delete("gone");
    let expected = r#"# was here
kind: A
env: # all
  - name: new
  # the first
  - name: a # its name
    value: "no # comment"
  - name: b # flow
run: | # a script
  # of the shell
  x # too
# of the last
words:
  - p # one
  - q
# the end
"#;
    assert_eq!(manifest.render(), expected);
}

#[test]
fn json_lists_and_utf_16_are_read() {
    let json = r#"{"kind": "List", "items": [{"kind": "A"}, {"kind": "B"}]} {"kind": "C"}"#;
    let wide: Vec<u8> = format!("\u{feff}{json}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [json.as_bytes(), &wide, Manifest::parse(&wide).unwrap().render().as_bytes()] {
        let mut manifest = Manifest::parse(bytes).unwrap();
        assert_eq!(manifest.objects().iter().map(|object| object.kind()).collect::<String>(), "ABC");
    }
}

#[test]
fn any_text_that_is_written_reads_back_the_same() {
    let mut rng = fastrand::Rng::with_seed(5);
    let pieces = [
        "a", "on", "0", "7", "-", "--", "---", " ", "\n", "\n", "\t", "\r", ":", "#", "'", "\"", "\\", "<<",
        "é", "\u{85}", "\u{2028}", "$(A)", "*", "|", ".", "e",
    ];
    for _ in 0..20_000 {
        let text: String = (0..rng.usize(..6)).filter_map(|_| rng.choice(pieces)).collect();
        let value = json!({"kind": "A", "v": [text, [text], {&text: text}, {}, []], "w": text});
        let written = Manifest::of(vec![value.clone()]).render();
        let mut again = Manifest::parse(written.as_bytes()).unwrap_or_else(|why| panic!("{why}:\n{written}"));
        assert_eq!(*again.objects()[0], value, "{written}");
    }
}

/// Each outcome is that of kubectl 1.34.
#[test]
fn what_yaml_1_2_would_refuse_or_read_otherwise_is_read_as_kubectl_reads_it() {
    for (text, expected) in [
        ("v:\n- run: [\n    python, t.py,\n  ]", json!([{"run": ["python", "t.py"]}])),
        ("v:\n  w: {\n\"a\": [\n\t1]\n}", json!({"w": {"a": [1]}})),
        ("v:\n  w: 'one\n  two'", json!({"w": "one two"})),
        ("v: [cat, -]#all", json!(["cat", "-"])),
        ("v: |#script\n  a:, \\' !b,", json!("a:, \\' !b,\n")),
        (r#"v: ["it\'s", "\\'", 'c:\', d\']"#, json!(["it's", "\\'", "c:\\", "d\\'"])),
        ("v: [host:, {\"a\":}, hi!, port:]", json!(["host:", {"a": null}, "hi!", "port:"])),
        ("k: &k key\nv: {*k: 1, 0.1234567891: 2}", json!({"key": 1, "0.12345679": 2})),
        ("v: [&a [&a 1], *a]", json!([[1], 1])),
        ("v: \"a\u{85}b\"", json!("a b")),
        ("v: [!!binary b2s=, !!binary 4oI=, !int 1, ! 2]", json!(["ok", "\u{fffd}\u{fffd}", "1", "2"])),
        ("v: {!!merge <<: {a: !<tag:yaml.org,2002:int> '1'}}", json!({"a": 1})),
    ] {
        assert_eq!(read(text), Ok(expected), "{text}");
    }
    for (text, why) in [
        ("v: !!int one", "line 2: \"one\" is not a !!int"),
        ("v: 1\nw: \x07", "line 3: control characters"),
        ("v: *nowhere", "line 2: there is no anchor &nowhere"),
        ("v: [!!str, a]", "line 2: a tag needs a space"),
        ("v: 1\n...\nw: 2", "line 4: another document begins here"),
    ] {
        assert!(read(text).is_err_and(|error| error.starts_with(why)), "{text}: {:?}", read(text));
    }
}

#[test]
fn no_text_causes_a_panic() {
    let mut rng = fastrand::Rng::with_seed(7);
    let pieces = Vec::from_iter(
        "!~!!~!<~>~%~%C3~\\~\\u~\\x~\"~'~[~[~]~{~}~,~:~: ~? ~- ~|~\n~\n~\t~ ~#~&a~*a~a~é~\u{85}~\u{2028}~\u{feff}~...~---~2~<<"
            .split('~'),
    );
    for _ in 0..30_000 {
        let text: String = (0..rng.usize(..10)).filter_map(|_| rng.choice(&pieces).copied()).collect();
        if let Ok(mut manifest) = Manifest::parse(format!("kind: A\nv: {text}").as_bytes()) {
            manifest.objects()[0].set("w", 1);
            let mut again = Manifest::parse(manifest.render().as_bytes()).unwrap();
            assert_eq!(again.objects(), manifest.objects(), "{text:?}");
        }
    }
}

#[test]
fn a_file_past_a_limit_is_refused_without_being_read() {
    assert!(Manifest::load("/dev/zero").err().unwrap().contains("over 32 MiB, which is the limit"));
    let json = format!("{{\"v\": [{}0]}}", "0,".repeat(MAX_VALUES));
    assert!(Manifest::parse(json.as_bytes()).err().unwrap().contains("over 4000000 keys and values"));
    assert_eq!(json_values(r#"{"a,\",": ["\\", ":"]}"#), 4);
}

#[test]
fn all_documents_share_one_limit_on_aliases() {
    let document = format!("---\nkind: A\na: &a {}\nb: [{}]\n", "x".repeat(10_000), "*a,".repeat(1000));
    assert!(Manifest::parse(document.as_bytes()).is_ok());
    assert!(Manifest::parse(document.repeat(7).as_bytes()).err().unwrap().contains("stand for too much"));
}

/// With a search for each item, this would take many minutes.
#[test]
fn the_comments_of_a_long_list_follow_their_items() {
    let items: String = (0..30_000).map(|n| format!("  - name: n{n} # c{n}\n")).collect();
    let mut manifest = Manifest::parse(format!("kind: A\nv:\n{items}").as_bytes()).unwrap();
    manifest.objects()[0].edit_list("v", |items| items.insert(0, "new".into()));
    assert!(manifest.render() == format!("kind: A\nv:\n  - new\n{items}"));
}
