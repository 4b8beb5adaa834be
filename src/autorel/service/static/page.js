// The grading page. The server holds all state; this script shows it and sends each mark back.
// Text enters the page only as text nodes, so nothing in a user's data can become markup.

const PICKS = {
  adaptive: "Pairs to settle",
  unjudged: "Unjudged pairs",
  uncertain: "Uncertain pairs",
  informative: "Informative pairs",
  suspect: "Labels to check again",
  disputed: "Disputed pairs",
  random: "Audit of random pairs",
  queries: "Audit of whole queries",
  decisive: "Audit of a comparison",
};
const RETRY_MS = 1000;
const [main, nav, status] = ["main", "nav", "status"].map((id) => document.getElementById(id));

let rater = localStorage.rater;
let queue; // The open queue's name, grades, keys and rubric.
let shortcuts = {}; // What each key does on the present screen.
let busy = false; // While this is set keys do nothing, so no grade lands on a product that was not yet on screen.

function element(tag, attributes, ...children) {
  const [name, ...classes] = tag.split(".");
  const made = document.createElement(name);
  made.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes ?? {})) {
    if (key === "style") made.style.cssText = value;
    else made[key] = value;
  }
  made.append(...children.flat().filter(Boolean));
  return made;
}

const count = (number, one, many = `${one}s`) => `${number.toLocaleString("en")} ${number === 1 ? one : many}`;
const percent = (share) => `${Math.floor(share * 100)}%`;
const hue = (grade) => `--hue: ${Math.round(4 + (136 * (grade / (queue.grades.length - 1)) ** 1.5))}`;
const chip = (kind, grade, text) => element(`span.chip.grade.${kind}`, { style: hue(grade) }, text);

function report(text, fault = false) {
  status.textContent = text;
  status.className = fault ? "fault" : "";
}

// Every request is safe to repeat, so one that gets no answer is sent until it does.
async function call(path, body) {
  for (;;) {
    let response, content;
    try {
      response = await fetch(new URL(path, location.origin + location.pathname), {
        method: body ? "POST" : "GET",
        body: body && JSON.stringify({ rater, ...body }),
      });
      content = await response.json();
    } catch {
      content = { detail: "The server does not answer." };
      response = undefined;
    }
    if (response?.ok) {
      if (status.className) report("");
      return content;
    }
    if (response && response.status < 429) throw new Error(content.detail);
    report(`${body && "mark" in body ? "Not saved yet. " : ""}${content.detail} Trying again…`, true);
    await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
  }
}

// Runs one action at a time.
async function act(action) {
  if (busy) return;
  const hash = location.hash;
  busy = true;
  main.ariaBusy = "true";
  try {
    await action();
  } catch (error) {
    report(error.message, true);
  }
  busy = false;
  main.ariaBusy = "false";
  if (location.hash !== hash) act(route);
}

function show(keys, ...content) {
  shortcuts = { q: () => (location.hash = ""), ...keys };
  main.replaceChildren(...content);
}

function button(key, label, action, attributes = {}, classes = "") {
  const onclick = () => act(action);
  return element(`button${classes}`, { onclick, disabled: !action, ...attributes }, key && element("kbd", {}, key.toUpperCase()), label);
}

function navigation(...links) {
  const onclick = (event) => (event.preventDefault(), act(askName));
  nav.replaceChildren(...links, element("a", { href: "#", title: "Change rater", onclick }, rater));
}

function progress({ progress: { pairs, graded, settled, left, second, queries_left }, agreement }) {
  const part = (number) => element("i", { style: `width: ${(100 * number) / pairs}%` });
  const facts = [
    `${graded.toLocaleString("en")} of ${count(pairs, "pair")} graded`,
    settled && `${settled.toLocaleString("en")} settled`,
    queries_left ? `${count(queries_left, "query", "queries")} left` : "nothing left",
    second && `${second.toLocaleString("en")} for a second rater`,
    agreement?.pairs && `raters agree on ${percent(agreement.share)} of ${count(agreement.pairs, "pair")}`,
  ];
  const bar = element("div.bar", {}, part(graded), part(settled));
  return element("div", {}, bar, element("div.quiet.progress", {}, facts.filter(Boolean).join(" · ")));
}

function askName() {
  const input = element("input", { required: true, maxLength: 60, pattern: ".*\\S.*", ariaLabel: "Your name" });
  const onsubmit = (event) => {
    event.preventDefault();
    rater = localStorage.rater = input.value.trim();
    act(route);
  };
  const form = element("form.card.narrow", { onsubmit },
    element("h1", {}, "Who is grading?"),
    element("p.quiet", {}, "Your name is kept with each of your grades."),
    element("p", {}, input, " ", element("button.primary", {}, "Start")));
  nav.replaceChildren();
  show({}, form);
  input.focus();
}

async function showHome(notice) {
  const { queues, reports } = await call("queues");
  const card = (each) => {
    if (each.error) return element("p.notice", {}, each.error);
    const raters = Object.entries(each.raters).map(([name, grades]) => `${name}: ${count(grades, "grade")}`);
    const facts = [new Date(each.made * 1000).toLocaleDateString(), each.name, ...raters];
    return element("a.card", { href: `#${each.name}` },
      element("h2", {}, PICKS[each.pick] ?? each.pick), element("div.quiet", {}, facts.join(" · ")), progress(each));
  };
  const link = (name) => element("p", {}, element("a", { href: `reports/${name.split("/").map(encodeURIComponent).join("/")}` }, name));
  navigation();
  show({}, element("div.narrow", {},
    notice && element("p.notice", {}, notice),
    element("h1", {}, "Queues"),
    queues.map(card),
    !queues.length && element("p.card", {}, "There is nothing to grade. Write a queue with autorel review, or start the server with input=pairs.csv."),
    element("div.card", {}, element("h2", {}, "Reports"), reports.map(link), element("p", {}, element("a", { href: "docs" }, "The HTTP API")))));
  main.querySelector("a.card")?.focus();
}

function describe(product) {
  const fields = Object.entries(product.fields).flatMap(([name, text]) => [element("dt", {}, name), element("dd", { dir: "auto" }, text)]);
  return [
    /^https?:\/\//i.test(product.image) && element("img", { src: product.image, alt: "" }),
    element("h2", { dir: "auto" }, product.title || "(no title)"),
    element("dl", {}, fields),
  ];
}

// A button for each grade, with its key added to `keys`. Without `give`, they are disabled.
function gradeButtons(keys, give, given) {
  return element("div.buttons", {}, queue.grades.map((name, grade) => {
    const action = (keys[queue.keys[grade]] = give && (() => give(grade)));
    return button(queue.keys[grade], name, action, { style: hue(grade), ariaPressed: String(grade === given) }, ".grade");
  }));
}

// The rater's earlier marks in this tab, newest last. They outlast a reload.
const undoKey = () => `undo ${queue.name} ${rater}`;
const undoList = () => JSON.parse(sessionStorage[undoKey()] ?? "[]");

async function save(row, mark, undo) {
  report("Saving…");
  const state = await call(`queues/${queue.name}/mark`, { row, mark });
  sessionStorage[undoKey()] = JSON.stringify(undo.slice(-200));
  report("Saved");
  return state;
}

const setMark = (row, mark, before, dispute) => save(row, mark, [...undoList(), { row, mark: before ?? null, dispute }]);

// The action that undoes the last mark, if any. Among the disputes it must be one of theirs, or it would go unseen.
function undoer(then, dispute = false) {
  const earlier = undoList(), last = earlier.pop();
  return last && (last.dispute || !dispute) && (async () => then(await save(last.row, last.mark, earlier), last.row));
}

async function nextQuery() {
  showQuery(await call(`queues/${queue.name}/open`, {}));
}

function showEnd(state) {
  const { left, second } = state.progress, undo = undoer(showQuery);
  const rest = left || second ? "What is left was skipped, needs a second rater, or is open in another rater's browser." : "Every query is finished.";
  show({ u: undo, Enter: nextQuery }, progress(state), element("div.card.narrow.end", {},
    element("h1", {}, "Nothing is left for you"),
    [rest, ...state.findings].map((line) => element("p", {}, line)),
    element("p.quiet", {}, `The grades are in ${queue.file}`),
    element("div.buttons.minor", {}, button("U", "Undo", undo), button("↵", "Look again", nextQuery))));
}

function gradeChip(product, current, before) {
  if (product.mark === "skip") return element("span.chip.quiet", {}, "skipped");
  if (product === current && product.mark === undefined) return; // Other grades for it could sway the rater.
  const grade = product.mark ?? product.known;
  if (grade !== undefined) return chip("person", grade, queue.grades[grade]);
  if (product.suggestion === undefined) return;
  const sure = product.confidence ? percent(product.confidence) : "";
  const changed = (before.get(product.row) ?? product.suggestion) !== product.suggestion ? ".changed" : "";
  return chip(`suggested${changed}`, product.suggestion, `${queue.grades[product.suggestion]} ${sure}`);
}

// `before` has the suggestions that were on screen until now, so that those which changed can flash.
function showQuery(state, row = state.query?.next, before = new Map()) {
  navigation(element("a", { href: `#${queue.name}/disputes` }, `Disputes (${state.disputes})`));
  const { query } = state;
  if (!query) return showEnd(state);
  const isOpen = (product) => (product.mark ?? product.known) === undefined;
  const products = query.products.toSorted((one, other) => isOpen(one) - isOpen(other));
  const index = products.findIndex((product) => product.row === row), current = products[index];
  const give = current && (async (mark) => {
    const next = await setMark(row, mark, current.mark);
    if (next.query.next === null && !next.query.settled) return nextQuery();
    showQuery(next, next.query.next, new Map(products.map((product) => [product.row, product.suggestion])));
  });
  const move = (step) => () => showQuery(state, products.at((Math.max(index, step < 0 ? 0 : -1) + step) % products.length).row);
  const toggleRubric = () => (localStorage.rubric = rubric.open = !rubric.open);
  const keys = {
    s: give && (() => give("skip")),
    u: undoer(showQuery),
    d: toDisputes,
    r: toggleRubric,
    j: move(1),
    k: move(-1),
    ArrowDown: move(1),
    ArrowUp: move(-1),
    PageDown: () => asked.scrollBy(0, 120),
    PageUp: () => asked.scrollBy(0, -120),
    Enter: query.next === null && nextQuery,
  };

  const suggested = products.filter((product) => product.suggestion !== undefined).length;
  const outlook = suggested && query.accuracy !== null && `About ${percent(query.accuracy)} of the ${count(suggested, "suggestion")} should be right.`;
  const hidden = query.second_opinion ? "You are the second rater, so other grades are hidden." : state.blind && "The model's grades are hidden.";
  const asked = current
    ? element("div.card.ask", {}, describe(current))
    : element("div.card.ask.settled", {},
      element("h2", {}, query.settled ? "This query is settled" : "This query is finished"),
      element("p", {}, outlook), element("p.quiet", {}, "Go on to the next query, or choose a product to grade it too."));
  const list = element("ul.card.products", {}, products.map((product) =>
    element("li", { ariaCurrent: String(product === current), onclick: () => act(() => showQuery(state, product.row)) },
      element("span", { dir: "auto" }, product.title), gradeChip(product, current, before))));
  const rubric = element("details", { open: (localStorage.rubric ?? String(innerWidth > 760)) === "true" },
    element("summary", { onclick: () => (localStorage.rubric = !rubric.open) }, "Rubric"), element("p", {}, queue.rubric));

  // A finished query gives way to the next without a key, so a new one flashes.
  const isNewQuery = main.querySelector("h1")?.textContent !== query.text;
  const scrolled = isNewQuery ? 0 : main.querySelector(".products")?.scrollTop ?? 0;
  show(keys, progress(state), element("div.columns", {},
    element("section", {},
      query.notice && element("p.notice", {}, query.notice),
      element("p.eyebrow", {}, "Query"), element(isNewQuery ? "h1.changed" : "h1", { dir: "auto" }, query.text), asked,
      element("div.controls", {},
        current ? gradeButtons(keys, give, current.mark) : element("div.buttons", {}, button("↵", "Next query", nextQuery, {}, ".primary")),
        element("div.buttons.minor", {}, button("S", "Skip", keys.s), button("U", "Undo", keys.u),
          current && keys.Enter && button("↵", "Next query", nextQuery))),
      element("p.quiet.keyboard", {}, "↑ ↓ another product · R rubric · D disputes · Q queues"), rubric),
    element("section", {},
      element("p.quiet.outlook", {}, `${count(products.length, "product")}. `, query.settled && "Settled. ", hidden || outlook), list)));
  scrollTo(0, 0);
  list.scrollTop = scrolled;
  const item = list.children[index];
  if (item && (item.offsetTop < scrolled || item.offsetTop + item.offsetHeight > scrolled + list.clientHeight)) {
    list.scrollTop = item.offsetTop - list.clientHeight / 2;
  }
}

const toDisputes = () => (location.hash = `${queue.name}/disputes`);

async function showDisputes(index = 0) {
  const state = await call(`queues/${queue.name}/disputes`), { listed } = state;
  index = Math.max(0, Math.min(index, listed.length - 1));
  const keys = { j: () => showDisputes(index + 1), k: () => showDisputes(index - 1), u: undoer(() => showDisputes(index), true) };
  Object.assign(keys, { ArrowDown: keys.j, ArrowUp: keys.k, d: () => (location.hash = queue.name) });
  const card = ({ query, product, grades }, position) => {
    const own = Object.entries(grades).find(([name]) => name.toLowerCase() === rater.toLowerCase())?.[1][0];
    const give = async (grade) => {
      await setMark(product.row, grade, own, true);
      await showDisputes(position);
    };
    const votes = Object.entries(grades).flatMap(([name, given]) => given.map((grade) => chip("person", grade, `${name}: ${queue.grades[grade]}`)));
    return element(`div.card.dispute${position === index ? ".current" : ""}`, {},
      element("p.quiet", { dir: "auto" }, `Query: ${query}`), describe(product),
      element("div.votes", {}, votes), gradeButtons(position === index ? keys : {}, give, own));
  };
  const { alpha, by_rater } = state.agreement;
  const shares = Object.entries(by_rater).map(([name, share]) => `${name} agrees with the others on ${percent(share)}`);
  if (alpha !== null) shares.push(`Krippendorff's alpha is ${alpha.toFixed(2)}`);
  navigation(element("a", { href: `#${queue.name}` }, "Back to grading"));
  show(keys, progress(state), element("div.narrow", {},
    element("h1", {}, "Disputes"),
    element("p.quiet", {}, listed.length
      ? "Raters differ on these pairs, and no grade has a majority. Add your grade, or change it. Until then, the median counts, or the lower of two."
      : "No pair is in dispute."),
    element("p.quiet", {}, shares.join(" · ")), listed.map(card), element("div.buttons.minor", {}, button("U", "Undo", keys.u))));
  main.querySelector(".current")?.scrollIntoView({ block: "nearest" });
}

async function route() {
  const [name, screen] = location.hash.slice(1).split("/");
  if (!rater) return askName();
  report("");
  if (!name) return showHome();
  try {
    queue = { name, ...(await call(`queues/${encodeURIComponent(name)}`)) };
  } catch (error) { // An old link may name a queue that is gone.
    return showHome(error.message);
  }
  await (screen === "disputes" ? showDisputes() : nextQuery());
}

addEventListener("hashchange", () => act(route));
addEventListener("keydown", (event) => {
  const moves = event.key.startsWith("Arrow");
  if (event.ctrlKey || event.metaKey || event.altKey || (event.repeat && !moves) || event.target.matches("input")) return;
  if (event.key === "Enter" && event.target.matches("a, button, summary")) return;
  // By position, since on some layouts, such as French, the digits need Shift.
  const digit = /^\d$/.test(event.key) ? event.key : /^Digit(\d)$/.exec(event.code)?.[1];
  const action = shortcuts[digit ?? (event.key.length === 1 ? event.key.toLowerCase() : event.key)];
  if (action) {
    event.preventDefault();
    act(action);
  }
});
act(route);
