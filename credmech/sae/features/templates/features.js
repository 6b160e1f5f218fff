const ROWS_AT_ONCE = 200;
const element = (id) => document.getElementById(id);
const normalize = (word) => word.trim().toLowerCase();
const data = JSON.parse(element("data").textContent);
const captions = data.captions.map(normalize);
const features = data.features.map(([number, fires, max, firesOn, promotes, suppresses, captionIds], place) => ({
  number, fires, max, firesOn, promotes, captionIds, place, words: [firesOn, promotes, suppresses].map((words) => words.map(normalize)),
}));
const orders = {
  listed: (a, b) => b.match - a.match,
  often: (a, b) => b.fires - a.fires,
  rare: (a, b) => (a.fires || 2) - (b.fires || 2),
  strong: (a, b) => b.max - a.max,
};
let matches = [];

// A whole word counts more than a part of one, and what a feature fires on more than its logits.
function match(feature, query, inCaption) {
  if (!query) return feature.max > 0 ? 2 : 1;
  if (query === String(feature.number)) return Infinity;
  const scores = feature.words.flatMap((words, kind) => words.map((word, rank) =>
    (word === query ? 100 : word.includes(query) ? 1 : 0) / 3 ** kind / (1 + rank) / Math.sqrt(words.length)));
  return Math.max(0, ...scores) + feature.captionIds.filter((n) => inCaption[n]).length;
}

function search() {
  const query = normalize(element("search").value);
  const inCaption = captions.map((text) => text.includes(query));
  for (const feature of features) feature.match = match(feature, query, inCaption);
  matches = features.filter((feature) => feature.match > 0).sort(orders[element("sort").value]);
  element("count").textContent = `${matches.length.toLocaleString("en")} of ${features.length.toLocaleString("en")} features: number, firing rate, example`;
  element("list").replaceChildren();
  listMore();
}

function listMore() {
  const list = element("list");
  for (const feature of matches.slice(list.children.length, list.children.length + ROWS_AT_ONCE)) {
    const link = list.appendChild(document.createElement("a"));
    link.href = `#${feature.number}`;
    link.classList.toggle("open", link.hash === location.hash);
    const share = feature.fires === null ? "" : `${Number((100 * feature.fires).toPrecision(2))}%`;
    const tokens = new Set(feature.firesOn.map((token) => token.replaceAll("\n", "↵").trim() || "␣"));
    const label = [...tokens].join(" · ") || (data.captions[feature.captionIds[0]] ?? "");
    for (const text of [feature.number, share, label]) link.appendChild(document.createElement("span")).textContent = text;
  }
}

async function show() {
  const hash = location.hash;
  const feature = features.find((candidate) => `#${candidate.number}` === hash);
  if (!feature) return;
  const packed = atob(element(`pack-${Math.floor(feature.place / data.cardsPerPack)}`).textContent);
  const bytes = new Blob([Uint8Array.from(packed, (letter) => letter.charCodeAt(0))]);
  const cards = await new Response(bytes.stream().pipeThrough(new DecompressionStream("gzip"))).json();
  if (hash !== location.hash) return;
  element("card").innerHTML = cards[feature.place % data.cardsPerPack];
  element("card").scrollTop = 0;
  for (const picture of document.querySelectorAll("[data-picture]")) {
    picture.src = element(`picture-${picture.dataset.picture}`).textContent;
  }
  while (element("list").children.length <= matches.indexOf(feature)) listMore();
  for (const link of element("list").children) link.classList.toggle("open", link.hash === hash);
  document.querySelector("#list .open")?.scrollIntoView({ block: "nearest" });
}

element("search").addEventListener("input", search);
element("sort").addEventListener("change", search);
element("list").addEventListener("scroll", ({ target }) => {
  if (target.scrollTop + 2 * target.clientHeight > target.scrollHeight) listMore();
});
addEventListener("hashchange", show);
search();
show();
