// Puts the glossary's definitions and Troubleshooting's entries first in a search.
// Sphinx's scorer cannot: it is only offered a heading that the query is at least half of, and never
// one that is a part of the query, as an error's text is of a pasted message.
document.addEventListener("DOMContentLoaded", () => {
  if (typeof Search === "undefined") return; // Only the search page has it.

  // Whole words between spaces. Numbers are made alike, since an error's vary with the machine.
  const words = (text) =>
    ` ${(text.toLowerCase().match(/\w+/g) ?? []).join(" ").replace(/\b\d+\b/g, "0")} `;
  // One common word, such as "JAX", is in too many errors to single any out.
  const isSpecific = (text) => /[ _]/.test(text.trim());

  // From 0 for no match to 1 for the same words. "..." in a heading stands for any words.
  const likeness = (query, heading, isError) => {
    const whole = words(heading);
    if (whole.replaceAll(" ", "") === query.replaceAll(" ", "")) return 1; // As AllReduce is.
    if (whole.includes(query) && (!isError || isSpecific(query))) return query.length / whole.length;
    const isQuoted = heading.split("...").every((part) => query.includes(words(part).trimEnd()));
    return isError && isSpecific(whole) && isQuoted ? Math.min(whole.length / query.length, 0.99) : 0;
  };

  const entries = (query) => {
    const { alltitles, docnames, filenames, titles } = Search._index;
    const found = [];
    for (const [heading, places] of Object.entries(alltitles)) {
      for (const [page, id] of places) {
        const isError = docnames[page] === "docs/troubleshooting";
        if (!id || !(isError || docnames[page] === "docs/glossary")) continue;
        const names = [heading, ...heading.split(", or ")];
        const best = Math.max(...names.map((name) => likeness(words(query), name, isError)));
        // An error's whole text leads, and then a definition, and then the errors that mention it.
        const score = !isError ? 1 + best : best === 1 ? 3 : best;
        const title = `${titles[page]} > ${heading}`;
        if (best) found.push([docnames[page], title, `#${id}`, null, score, filenames[page], "title"]);
      }
    }
    return found.sort((one, other) => one[4] - other[4]);
  };

  // Sphinx shows its list from the end.
  const search = Search._performSearch;
  Search._performSearch = (query, ...terms) => {
    const first = entries(query);
    const isOther = ([page, , id]) => !first.some((each) => each[0] === page && each[2] === id);
    return [...search(query, ...terms).filter(isOther), ...first];
  };
});
